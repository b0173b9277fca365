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
overrides: []
embeddings:
  method: rtn
  type: q6_k
  bits: 6
  group_size: 16
  symmetric: true
  activations: none
