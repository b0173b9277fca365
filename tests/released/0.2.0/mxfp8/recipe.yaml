quantize:
  method: rtn
  type: mxfp8
  bits: 8
  group_size: 32
  symmetric: true
  activations: group
equalize: false
format: mxfp8-quantized
targets: []
ignore: []
overrides: []
