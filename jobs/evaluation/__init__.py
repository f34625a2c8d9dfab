"""Evaluation of a model on labeled rows."""
