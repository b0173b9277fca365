# A GGUF for llama.cpp and Ollama at 4 bits. Text from --calibration makes it more accurate.
format: gguf
equalize: true
quantize:
  method: auto   # gptq if there is text, and otherwise rtn
  type: q4_k     # or IQ4_NL, where a width is no multiple of 256
shared:          # in a mixture of experts: attention and the other layers that every token passes through
  bits: 6
