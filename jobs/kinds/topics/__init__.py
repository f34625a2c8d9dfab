"""The topics job: assign topics to texts."""
