"""Classification and correlation metrics."""
