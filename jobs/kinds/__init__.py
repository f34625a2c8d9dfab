"""One package for each job kind. They do not import each other."""
