"""Inference engines on OpenVINO."""
