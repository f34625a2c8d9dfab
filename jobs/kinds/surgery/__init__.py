"""Add and redefine words by editing a model's tokenizer and embedding matrix."""
