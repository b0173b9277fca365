prune:
  method: magnitude
  pattern: '2:4'
  refine: 0
quantize:
  method: rtn
  type: fp8
  bits: 8
  group_size: channel
  symmetric: true
  activations: token
equalize: false
format: sparse-24-bitmask
targets: []
ignore: []
overrides: []
