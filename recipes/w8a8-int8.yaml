# int8 weights and activations, for large batches on any GPU but Blackwell.
quantize:
  method: rtn
  type: int
  bits: 8
  group_size: channel
  activations: token   # each token is scaled as it arrives, so no calibration is needed
