"""Recipes: YAML in, a typed and frozen description of the job out."""
