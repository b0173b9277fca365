"""Equalization: rescale channels between adjacent layers, so that they quantize better and compute the same.

`folds` finds where that is possible, by rule or through `proofs` and `tracing`. `balance` chooses the factors.
"""
