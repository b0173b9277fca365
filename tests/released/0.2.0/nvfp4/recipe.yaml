quantize:
  method: rtn
  type: nvfp4
  bits: 4
  group_size: 16
  symmetric: true
  clip: true
  activations: none
equalize: true
format: nvfp4-pack-quantized
targets: []
ignore: []
overrides: []
