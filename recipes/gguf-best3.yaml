# The most accurate GGUF in the size of gguf-q3: GPTQ, then distillation. It wants a GPU.
format: gguf
equalize: true
quantize:
  method: gptq
  type: iq3_s
budget:
  bits: 2.8    # and half a bit for scales; each matrix gets the type that suits it
distill:
  steps: 256
calibration:     # the model's own text, mixed with any from --calibration
  samples: 128
  length: 512
