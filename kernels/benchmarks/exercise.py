"""Launch every kind of kernel on ragged shapes, for compute-sanitizer to watch. `make sanitize` runs it."""

import torch
from contenders import BF16, CONTENDERS, random, weight_only

from lowbit_kernels import ActivationFormat, ExpertLinear, PackedExperts, attention, fake_quantize, feedback, pointwise

OURS = (
    "int4",
    "int8",
    "ternary",
    "sparse-bf16",
    "sparse-int8",
    "sparse-fp8",
    "int2",
    "int3",
    "nvfp4-w4a4",
    "mxfp4",
    "fp8-block",
)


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

    for name in ("int4", "int3", "nvfp4-w4a4", "ternary"):
        up, down = (ExpertLinear([CONTENDERS[name].build(5 * n, k)], 5) for n, k in ((256, 384), (48, 128)))
        for tokens in (1, 7, 45, 300):
            choices = torch.randint(-1, 6, (tokens, 2), device="cuda")  # some are no expert
            PackedExperts(up, down, "gelu_pytorch_tanh")(random(BF16, tokens, 384), choices, random(BF16, tokens, 2))
    fake_quantize(random(BF16, 3, 2100), ActivationFormat("int8"))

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
