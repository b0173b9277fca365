quantize:
  method: rtn
  type: fp8
  bits: 8
  group_size: channel
  symmetric: true
  activations: tensor
equalize: false
format: float-quantized
targets: []
ignore: []
overrides: []
calibration:
  samples: 2
  length: 16
  seed: 0
