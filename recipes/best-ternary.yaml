# Ternary weights from an ordinary model, by distillation. It wants a GPU, and loses much.
quantize:
  method: ternary
  group_size: 64    # with groups, the weights are stored as ordinary 2-bit integers
distill:
  steps: 1024
  rate: 8           # far more must change than at 4 bits
calibration:        # the model's own text, mixed with any from --calibration
  length: 512
