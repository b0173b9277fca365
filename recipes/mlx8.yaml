# A folder for mlx-lm at 8 bits, which loses next to nothing.
format: mlx
quantize:
  bits: 8
