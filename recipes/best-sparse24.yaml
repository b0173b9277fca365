# The most accurate 2:4 pruning: SparseGPT, block-wise refinement, then distillation. It wants a GPU.
prune:
  method: sparsegpt
  pattern: "2:4"
  refine: 1
format: sparse-24-bitmask   # `dense` stores the zeros instead, so that anything loads it
distill:
  steps: 1024
calibration:        # the model's own text, mixed with any from --calibration
  samples: 128
  length: 512
