// Which rows meet which expert. routing.py describes the two ways in which rows are laid out.
#pragma once
#include "common.cuh"

// Rows `first` to `end` of y are one expert's product with the rows of x from `input` on.
struct alignas(16) Batch {
  int expert, first, end, input;
};

struct Routes {
  const Batch* batches;      // of sorted rows. If there are none, each row is a batch of its own,
  const long long* choices;  // and these are the rows' experts.
  int experts;
  int settled;  // an earlier product has waited for the routes, so they can be read at once

  // What this block takes, up to ROWS rows. That may be none. Sorted, it is part blockIdx.y of batch blockIdx.z.
  // Unsorted, it is one of the gridDim.y choices that share row blockIdx.z of x.
  template <int ROWS>
  __device__ Batch batch() const {
    if (!settled) wait_for_previous_kernel();
    if (!batches) {
      const int row = blockIdx.z * gridDim.y + blockIdx.y;
      const unsigned long long choice = __ldcg(choices + row);
      return {int(choice), row, row + (choice < experts), int(blockIdx.z)};
    }
    const int4 whole = __ldcg((const int4*)batches + blockIdx.z);
    const int first = whole.y + blockIdx.y * ROWS;
    return {whole.x, first, whole.z, first};
  }
};

// The expert of each row, for a kernel that takes rows one by one. A row with none, as in a plain layer, gets the first.
struct Owners {
  const u32* experts;
  int stride, count;

  __device__ u32 of(u32 row) const {
    const u32 expert = experts ? __ldcg(experts + row * stride) : 0;
    return expert < count ? expert : 0;
  }
};
