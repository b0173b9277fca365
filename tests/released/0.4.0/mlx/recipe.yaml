quantize:
  method: rtn
  type: int
  bits: 4
  group_size: 64
  symmetric: false
  activations: none
equalize: true
format: mlx
targets: []
ignore: []
overrides:
- match:
  - '*.up_proj'
  quantize:
    method: rtn
    type: int
    bits: 3
    group_size: 64
    symmetric: false
    activations: none
- match:
  - '*.down_proj'
  quantize:
    method: rtn
    type: mxfp4
    bits: 4
    group_size: 32
    symmetric: true
    activations: none
embeddings:
  method: rtn
  type: int
  bits: 4
  group_size: 64
  symmetric: false
  activations: none
head:
  method: rtn
  type: int
  bits: 4
  group_size: 64
  symmetric: false
  activations: none
