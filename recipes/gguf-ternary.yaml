# BitNet b1.58 as a GGUF for llama.cpp. Only for models trained as ternary.
format: gguf
quantize:
  method: ternary   # in TQ2_0, or in Q4_0 where a width is no multiple of 256
