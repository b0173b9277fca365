"""Checkpoints as lowbit reads them: the stored model, and the containers that it does not write."""
