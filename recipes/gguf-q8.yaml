# A GGUF for llama.cpp and Ollama at 8 bits, which loses next to nothing.
format: gguf
quantize:
  type: q8_0
