prune:
  method: magnitude
  pattern: '2:4'
  refine: 0
equalize: false
format: sparse-24-bitmask
targets: []
ignore: []
overrides: []
