# The most accurate 3 bits: GPTQ, then distillation. It wants a GPU.
equalize: true
quantize:
  method: gptq
  bits: 3
  group_size: auto
  symmetric: auto   # zero points, except in experts, where transformers cannot load them
  clip: true
distill:
  steps: 256
  rate: 1.5
calibration:        # from --calibration FILE, or else the model writes its own text
  samples: 128
  length: 512
