quantize:
  method: rtn
  type: int
  bits: 4
  group_size: 32
  symmetric: true
  activations: none
equalize: false
format: pack-quantized
targets: []
ignore: []
overrides: []
