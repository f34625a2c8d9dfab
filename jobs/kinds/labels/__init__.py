"""Find doubtful labels, and the rows that are most worth labeling."""
