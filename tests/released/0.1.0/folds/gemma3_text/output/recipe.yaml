quantize:
  method: rtn
  type: int
  bits: 4
  group_size: 32
  symmetric: auto
  clip: true
  activations: none
equalize: true
format: pack-quantized
targets: []
ignore: []
overrides: []
