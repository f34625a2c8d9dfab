"""The relatedness job: score the semantic similarity of two texts."""
