# Accurate 4 bits: GPTQ, in the format and size of rtn4.
equalize: true
quantize:
  method: gptq
  bits: 4
  group_size: auto
  symmetric: true   # auto adds zero points: a little larger, and a little more accurate
  clip: true
calibration:        # from --calibration FILE, or else the model writes its own text
  samples: 128
  length: 512
