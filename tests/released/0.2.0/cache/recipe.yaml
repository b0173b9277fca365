quantize:
  method: imatrix
  type: int
  bits: 4
  group_size: 32
  symmetric: true
  activations: none
equalize: true
format: pack-quantized
targets: []
ignore: []
overrides: []
kv_cache: fp8
calibration:
  samples: 2
  length: 16
  seed: 0
