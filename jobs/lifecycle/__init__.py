"""Job state transitions, keys, dependencies, output delivery and cleanup."""
