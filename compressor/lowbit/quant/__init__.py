"""The vocabulary of compression: grids, schemes and weights. It imports nothing else of lowbit."""
