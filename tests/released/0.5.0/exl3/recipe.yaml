quantize:
  method: rtn
  type: trellis
  bits: 4
  group_size: channel
  symmetric: true
  clip: false
  activations: none
equalize: false
format: exl3
targets: []
ignore: []
overrides: []
head:
  method: rtn
  type: trellis
  bits: 6
  group_size: channel
  symmetric: true
  clip: false
  activations: none
