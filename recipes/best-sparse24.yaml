# The most accurate 2:4 pruning: SparseGPT, block-wise refinement, then distillation. It wants a GPU.
prune:
  method: sparsegpt
  pattern: "2:4"
  refine: 3
format: sparse-24-bitmask   # `dense` stores the zeros instead, so that anything loads it
distill:
  steps: 256
calibration:        # from --calibration FILE, or else the model writes its own text
  samples: 128
  length: 512
