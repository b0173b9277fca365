"""Gradients through a whole model: distillation, and each layer's sensitivity."""
