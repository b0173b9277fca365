"""Equalization: rescale channels between neighbouring layers, so that they round better and compute the same."""
