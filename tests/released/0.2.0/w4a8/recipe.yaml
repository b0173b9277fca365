quantize:
  method: rtn
  type: int
  bits: 4
  group_size: 32
  symmetric: true
  clip: true
  activations: token
equalize: true
format: pack-quantized
targets: []
ignore: []
overrides: []
