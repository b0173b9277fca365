# The most accurate 4 bits for mlx-lm, in the size of mlx4: GPTQ, then distillation. It wants a GPU.
format: mlx
equalize: true
quantize:
  method: gptq
  bits: 4
distill:
  steps: 256
calibration:     # from --calibration FILE, or else the model writes its own text
  samples: 128
  length: 512
