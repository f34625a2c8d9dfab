"""The training loop and the components that the trainers share."""
