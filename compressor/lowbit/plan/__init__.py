"""Headers, recipe and measurements -> what happens to each tensor, and every error that can be foreseen."""
