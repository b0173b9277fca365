# Accurate 2:4 pruning: SparseGPT, then block-wise refinement.
prune:
  method: sparsegpt
  pattern: "2:4"
  refine: 3      # epochs that train each block's kept weights toward the dense block
format: sparse-24-bitmask   # `dense` stores the zeros instead, so that anything loads it
calibration:     # the model's own text, mixed with any from --calibration
  samples: 128
  length: 512
