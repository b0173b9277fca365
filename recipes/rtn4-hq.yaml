# The usual choice: the most accurate 4 bits that need no text and no forward pass.
equalize: true       # balance the columns, and fold the factors into the module before them
quantize:
  method: rtn
  bits: 4
  group_size: auto
  symmetric: auto    # zero points, except in experts, where transformers cannot load them
  clip: true         # narrow a group's range by up to 8% where that rounds it better
shared:             # in a mixture of experts: attention and the other layers that every token passes through
  bits: 8
