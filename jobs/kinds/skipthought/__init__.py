"""Skip-thought encoders (Kiros et al., 2015): trained on books, and expanded from word vectors."""
