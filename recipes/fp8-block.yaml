# FP8 weights in blocks of 128 x 128, and FP8 activations in groups of 128, as DeepSeek publishes them.
quantize:
  type: fp8
  group_size: 128x128
  activations: group
