"""Inputs and outputs that are not local files: database tables, S3 objects and the standard streams."""
