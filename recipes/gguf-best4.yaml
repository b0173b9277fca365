# The most accurate 4-bit GGUF, in the size of gguf-q4: GPTQ, then distillation. It wants a GPU.
format: gguf
equalize: true
quantize:
  method: gptq
  type: q4_k     # or IQ4_NL, where a width is no multiple of 256
shared:          # in a mixture of experts: attention and the other layers that every token passes through
  bits: 6
distill:
  steps: 128     # half of best4's, so that a small model is within reach of a CPU
calibration:     # the model's own text, mixed with any from --calibration
  samples: 128
  length: 512
