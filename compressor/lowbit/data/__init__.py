"""A user's data set as documents, and then as windows of tokens."""
