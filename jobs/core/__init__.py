"""Base classes of all job kinds: specs, workflows and progress reporting."""
