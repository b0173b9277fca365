quantize:
  method: rtn
  type: int
  bits: 3
  group_size: 32
  symmetric: false
  activations: none
equalize: false
format: auto
targets: []
ignore: []
overrides:
- match:
  - '*.mlp.*'
  quantize:
    method: rtn
    type: fp8
    bits: 8
    group_size: tensor
    symmetric: true
    activations: none
