"""The deduplication job: exact, near-identical and reworded duplicates."""
