"""Submit a job, watch it, or run it embedded."""
