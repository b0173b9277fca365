# A GGUF for llama.cpp and Ollama at 2.5 bits, by GPTQ.
format: gguf
equalize: true
quantize:
  method: gptq
  type: iq2_s
budget:
  bits: 2      # and half a bit for scales; each matrix gets the type that suits it
calibration:     # the model's own text, mixed with any from --calibration
  samples: 128
  length: 512
