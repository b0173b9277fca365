# Accurate 4 bits: GPTQ, in the format and size of rtn4.
equalize: true
quantize:
  method: gptq
  bits: 4
  group_size: auto
  symmetric: true   # auto adds zero points: a little larger, and a little more accurate
  clip: true
shared:             # in a mixture of experts: attention and the other layers that every token passes through
  bits: 8
calibration:        # the model's own text, mixed with any from --calibration
  samples: 128
  length: 512
