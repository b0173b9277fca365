# MXFP4 weights: 4.25 bits, and less accurate than nvfp4. On gpt-oss it writes that model's own layout.
equalize: true
quantize:
  type: mxfp4
  clip: true
