# A folder for mlx-lm at 4 bits, the embedding and head included. Text from --calibration makes it more accurate.
format: mlx
equalize: true
quantize:
  method: auto   # gptq if there is text, and otherwise rtn
  bits: 4
  clip: true
shared:          # in a mixture of experts: attention and the other layers that every token passes through
  bits: 6
