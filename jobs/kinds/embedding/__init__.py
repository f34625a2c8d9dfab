"""The embedding job, which gives one vector per text, and the training of its encoders."""
