"""The matching job: the best corpus rows for each query."""
