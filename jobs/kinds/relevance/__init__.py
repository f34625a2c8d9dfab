"""The relevance job: score how well a passage answers a query."""
