# 4-bit weights, and each token's activations in int8. Add 'activation_type: fp8' for Hopper's own kernel.
equalize: true
quantize:
  bits: 4
  group_size: auto
  clip: true
  activations: token
