quantize:
  method: rtn
  type: q4_k
  bits: 4
  group_size: 32
  symmetric: false
  activations: none
equalize: true
format: gguf
targets: []
ignore: []
overrides:
- match:
  - '*.0.mlp.down_proj'
  quantize:
    method: rtn
    type: q2_k
    bits: 2
    group_size: 16
    symmetric: false
    activations: none
- match:
  - '*.1.mlp.down_proj'
  quantize:
    method: rtn
    type: q3_k
    bits: 3
    group_size: 16
    symmetric: true
    activations: none
- match:
  - '*.2.mlp.down_proj'
  quantize:
    method: rtn
    type: iq4_xs
    bits: 4
    group_size: 32
    symmetric: true
    activations: none
- match:
  - '*.3.mlp.down_proj'
  quantize:
    method: rtn
    type: iq3_s
    bits: 3
    group_size: 32
    symmetric: true
    activations: none
- match:
  - '*.4.mlp.down_proj'
  quantize:
    method: rtn
    type: iq3_xxs
    bits: 3
    group_size: 32
    symmetric: true
    activations: none
- match:
  - '*.5.mlp.down_proj'
  quantize:
    method: rtn
    type: iq2_s
    bits: 2
    group_size: 16
    symmetric: true
    activations: none
- match:
  - '*.6.mlp.down_proj'
  quantize:
    method: rtn
    type: iq2_xs
    bits: 2
    group_size: 16
    symmetric: true
    activations: none
- match:
  - '*.7.mlp.down_proj'
  quantize:
    method: rtn
    type: iq2_xxs
    bits: 2
    group_size: 32
    symmetric: true
    activations: none
embeddings:
  method: rtn
  type: q6_k
  bits: 6
  group_size: 16
  symmetric: true
  activations: none
