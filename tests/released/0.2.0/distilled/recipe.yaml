quantize:
  method: rtn
  type: int
  bits: 4
  group_size: 32
  symmetric: true
  activations: none
equalize: false
format: pack-quantized
targets: []
ignore: []
overrides: []
distill:
  steps: 8
  batch: 2
  rate: 1.0
  train: auto
calibration:
  samples: 2
  length: 16
  seed: 0
