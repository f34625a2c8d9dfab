"""Distill a teacher model into a smaller student on unlabeled texts."""
