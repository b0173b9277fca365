"""Launch every kind of kernel on ragged shapes, for compute-sanitizer to watch. `make sanitize` runs it."""

import torch
from contenders import BF16, CONTENDERS, random, weight_only

from lowbit_kernels import attention, feedback, pointwise

OURS = ("int4", "int8", "ternary", "sparse-bf16", "sparse-int8", "sparse-fp8")


@torch.no_grad()
def main() -> None:
    layers = [CONTENDERS[name].build(330, 1152) for name in OURS]
    layers += [
        weight_only(4, 32, True, 17, 96),
        weight_only(8, 24, True, 75, 1152),
        CONTENDERS["int4"].build(8200, 1024),
    ]
    for layer in layers:
        for m in (1, 13, 50, 1100 if layer is layers[-1] else 130):
            layer(random(BF16, m, layer.in_features))

    pointwise.gated(pointwise.rms_norm(random(BF16, 3, 8640), random(BF16, 8640), 1e-5), "silu")
    slot, starts = torch.zeros(1, dtype=torch.long, device="cuda"), torch.arange(2, device="cuda")
    cache = attention.AttentionCache(slot, starts, 300, 4, 2, 100, BF16)
    for tokens in (299, 1):
        queries = cache.store(random(BF16, 2, tokens, 800), *random(BF16, 2, 2, tokens, 100), None, 1e-5)
        slot += tokens * (tokens > 1)
    cache.attend(queries, 0.1)
    ones = torch.ones(3, 100, 70, device="cuda")
    feedback.round_in_turn(ones[0].clone(), ones, torch.eye(100, device="cuda"))
    torch.cuda.synchronize()
    print("Every kernel ran.")


if __name__ == "__main__":
    main()
