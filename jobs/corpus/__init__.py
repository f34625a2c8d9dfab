"""The pipeline for jobs that need the vectors of all rows, and nearest-neighbor search."""
