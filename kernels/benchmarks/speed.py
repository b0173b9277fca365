"""Time the kernels beside their peers: microseconds for the four products of one decoder layer.

    python kernels/benchmarks/speed.py int4 humming-int4 --batch 1 16 [--save FILE]

The floor is the time that the weights' bytes take at the GPU's full read speed. plot.py draws a saved file.

Peers are not dependencies: install humming-kernels, bitblas or exllamav3 to time them.
"""

import argparse
import json

import torch
from contenders import CONTENDERS, Contender, random
from timing import MODELS, bytes_per_microsecond, copies_needed, microseconds


def layer_times(contender: Contender, shapes: list[tuple[int, int]], batches: list[int]) -> dict[int, float]:
    times = {m: 0.0 for m in batches if m <= (contender.largest_batch or m)}
    for n, k in shapes:
        copies = [contender.build(n, k) for _ in range(copies_needed(n, k, contender.bits))]
        for m in times:
            times[m] += microseconds(copies, random(contender.takes, max(m, contender.smallest_batch), k))
    return times


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kernels", nargs="*", default=list(CONTENDERS), help=" ".join(CONTENDERS))
    parser.add_argument("--model", choices=MODELS, default="llama-8b")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16, 64, 256, 2048])
    parser.add_argument("--save", type=argparse.FileType("a"), help="append the results as JSON Lines")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.model}, microseconds")
    speed, weights = bytes_per_microsecond(), sum(n * k for n, k in MODELS[options.model])
    print(f"{'batch':20}    floor", *(f"{m:8}" for m in options.batch))
    for name in options.kernels:
        try:
            times = layer_times(CONTENDERS[name], MODELS[options.model], options.batch)
        except (ImportError, RuntimeError) as error:
            print(f"{name:20} did not run: {error}", flush=True)
        else:
            floor = weights * CONTENDERS[name].bits / 8 / speed
            print(f"{name:20}", *(f"{time:8.1f}" for time in (floor, *times.values())), flush=True)
            if options.save:
                record = {"model": options.model, "name": name, "floor": floor, "times": times}
                print(json.dumps(record), file=options.save, flush=True)


if __name__ == "__main__":
    main()
