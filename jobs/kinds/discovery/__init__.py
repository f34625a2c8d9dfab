"""Topic discovery: clusters of texts, with names, keywords and examples."""
