"""Queries about a model that are answered without a job."""
