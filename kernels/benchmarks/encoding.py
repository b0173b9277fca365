"""Measure the Viterbi search for trellis codes: its squared error on unit Gaussians, and its speed.

python kernels/benchmarks/encoding.py
"""

from functools import partial

import torch
from timing import microseconds

from lowbit_kernels import trellis, viterbi

SCALES = {1: 1, 2: 1, 3: 0.95, 4: 0.92, 5: 0.9, 6: 0.88, 7: 0.85, 8: 0.8}  # by which the weights meet the code book
TILES = (256, 4096)  # in one call; 256 are a row of tiles in a layer with 4096 outputs

if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print("bits  squared error  million weights a second, in calls of", *TILES, "tiles")
    torch.manual_seed(0)
    weights = torch.randn(max(TILES), trellis.POSITIONS, device="cuda")
    for bits, scale in SCALES.items():
        encode, scaled = partial(viterbi.encode, bits=bits), weights * scale
        error = (trellis.code_book("mul1", weights.device)[encode(scaled)].float() / scale - weights).square().mean()
        speeds = [count * trellis.POSITIONS / microseconds([encode], scaled[:count], repeats=3) for count in TILES]
        print(f"{bits:4} {error:14.3g}", *(f"{speed:8.1f}" for speed in speeds))
