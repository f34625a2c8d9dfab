"""Inference engines on torch."""
