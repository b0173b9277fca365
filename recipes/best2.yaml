# The most accurate 2 bits: GPTQ, then distillation. It wants a GPU.
equalize: true
quantize:
  method: gptq
  bits: 2
  group_size: auto
  symmetric: auto   # zero points, except in experts, where transformers cannot load them
  clip: true
shared:             # in a mixture of experts: attention and the other layers that every token passes through
  bits: 4
distill:
  steps: 1024
  rate: 1.5
calibration:        # the model's own text, mixed with any from --calibration
  samples: 128
  length: 512
