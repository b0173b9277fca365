quantize:
  method: ternary
  type: int
  bits: 2
  group_size: tensor
  symmetric: true
  activations: token
equalize: false
format: bitnet
targets: []
ignore: []
overrides: []
