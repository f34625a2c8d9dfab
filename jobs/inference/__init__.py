"""Tokenization, batching and the inference engines that compute vectors or logits for every scorer."""
