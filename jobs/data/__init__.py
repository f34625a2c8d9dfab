"""Shards, labeled examples and input files."""
