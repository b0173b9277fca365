"""What a checkpoint's tensors are in their model: its family, its matrices, and the role of each."""
