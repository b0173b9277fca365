# 4-bit weights, rounded to nearest. The quickest, and less accurate than rtn4-hq.
quantize:
  method: rtn
  bits: 4
  group_size: auto   # the largest of 128, 64 and 32 that divides the layers
  symmetric: true    # false adds zero points: a little larger, and a little more accurate
