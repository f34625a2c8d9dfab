"""A model's files and config, references to models, the registry and the Hugging Face Hub."""
