"""Checkpoint folders and their files (safetensors, pickles, GGUF, configs): reading, writing and publishing them."""
