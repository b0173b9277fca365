# NVFP4 weights and activations, for Blackwell's FP4 products. It calibrates the activations' range.
equalize: true
quantize:
  method: gptq
  type: nvfp4
  clip: true
  activations: group
