"""Account for the microseconds of one decoding step at batch 1, kernel by kernel. Needs a GPU.

python compressor/benchmarks/decode_step.py bitnet-3b ternary --work DIR [--context N]

The models are those of serving.py. Launches overlap, so a kernel is charged the time from the end of the
one before it to its own end.
"""

import argparse
import collections
import itertools
from pathlib import Path
from typing import Any

import torch
from serving import whole_model
from torch.profiler import ProfilerActivity, profile

from lowbit.runtime.decoding import decoder_for

STEPS = 4


@torch.no_grad()
def account(model: Any, context: int) -> None:
    decoder, ids = decoder_for(model, 1, context + 16), torch.randint(1000, (1, context), device=model.device)
    decoder.run(ids, torch.ones_like(ids), 4, lambda _: False)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(STEPS):
            decoder.decode()
        torch.cuda.synchronize()
    kernels = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels.sort(key=lambda kernel: kernel.time_range.end)
    kernels = kernels[len(kernels) // STEPS - 1 :]
    times = collections.defaultdict(list)
    for before, kernel in itertools.pairwise(kernels):
        times[kernel.name[:130]].append(kernel.time_range.end - before.time_range.end)
    print("in all  launches    each")
    for name, spans in times.items():
        print(f"{sum(spans) / (STEPS - 1):7.1f}{len(spans) / (STEPS - 1):8.0f}{sum(spans) / len(spans):9.2f}  {name}")
    print(f"{sum(map(sum, times.values())) / (STEPS - 1):7.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape")
    parser.add_argument("weights")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--context", type=int, default=256)
    options = parser.parse_args()
    account(whole_model(options.shape, options.weights, options.work), options.context)
