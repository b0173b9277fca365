"""Calibration: sample windows of tokens, run them through a model a block at a time, and compress each block."""
