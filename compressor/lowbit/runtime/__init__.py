"""Run a checkpoint as a transformers model: a block at a time, or packed on the bundled kernels to generate text."""
