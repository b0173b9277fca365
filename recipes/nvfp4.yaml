# NVFP4 weights: 4.5 bits, and more accurate than int4 with no text. vLLM runs it on any NVIDIA GPU.
equalize: true
quantize:
  type: nvfp4
  clip: true         # each group of 16 takes whichever of eight scales rounds it best
