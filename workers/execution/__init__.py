"""Run steps in supervised child processes."""
