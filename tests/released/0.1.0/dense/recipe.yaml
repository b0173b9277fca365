prune:
  method: magnitude
  pattern: '2:4'
  refine: 0
equalize: false
format: dense
targets: []
ignore: []
overrides: []
