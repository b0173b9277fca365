# The most accurate 4 bits for mlx-lm, in the size of mlx4: GPTQ, then distillation. It wants a GPU.
format: mlx
equalize: true
quantize:
  method: gptq
  bits: 4
shared:          # in a mixture of experts: attention and the other layers that every token passes through
  bits: 6
distill:
  steps: 256
calibration:     # the model's own text, mixed with any from --calibration
  samples: 128
  length: 512
