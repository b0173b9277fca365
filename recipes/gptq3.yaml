# 3-bit weights by GPTQ, for when size matters most.
equalize: true
quantize:
  method: gptq
  bits: 3
  group_size: auto
  symmetric: auto   # zero points, except in experts, where transformers cannot load them
  clip: true
shared:             # in a mixture of experts: attention and the other layers that every token passes through
  bits: 4
calibration:        # the model's own text, mixed with any from --calibration
  samples: 128
  length: 512
