"""Convert texts to token ids."""
