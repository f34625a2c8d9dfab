"""What the work is: job kinds, their parameters and steps, and the model code they run."""
