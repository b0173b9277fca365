"""A checkpoint seen as a model: its family, its layers' matrices however they are stored, and the role of each."""
