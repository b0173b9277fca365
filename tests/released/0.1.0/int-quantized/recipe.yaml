quantize:
  method: rtn
  type: int
  bits: 8
  group_size: channel
  symmetric: true
  activations: token
equalize: false
format: int-quantized
targets: []
ignore: []
overrides: []
