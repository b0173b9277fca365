# The most accurate 4 bits of all: trellis codes in EXL3, with distilled scales. It wants a GPU.
format: exl3
quantize:
  method: gptq
  type: trellis
  bits: 4
shared:          # in a mixture of experts: attention and the other layers that every token passes through
  bits: 6
distill:
  steps: 256
  rate: 0.5
calibration:     # the model's own text, mixed with any from --calibration
  samples: 256
  length: 512
