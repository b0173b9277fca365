quantize:
  method: rtn
  type: mxfp4
  bits: 4
  group_size: 32
  symmetric: true
  clip: true
  activations: none
equalize: true
format: mxfp4-pack-quantized
targets: []
ignore: []
overrides: []
