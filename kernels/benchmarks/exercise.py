"""Launch every kind of kernel on ragged shapes, for compute-sanitizer to watch. `make sanitize` runs it."""

from functools import partial
from unittest import mock

import torch
from contenders import BF16, CONTENDERS, INT8, random, ternary, trellis, weight_only

from lowbit_kernels import (
    ActivationFormat,
    ExpertLinear,
    PackedExperts,
    PackedLinear,
    attention,
    fake_quantize,
    feedback,
    persistent,
    pointwise,
    routing,
    trellis_linear,
    viterbi,
)
from lowbit_kernels.argmax import argmax

OURS = (
    "int4",
    "int4-offsets",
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


def products() -> None:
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
    ones = torch.ones(3, 100, 70, device="cuda")
    feedback.round_in_turn(ones[0].clone(), ones, torch.eye(100, device="cuda"))


def trellis_codes() -> None:
    joined = PackedLinear.joined([trellis(4, "mul1", n, 1152) for n in (256, 128)])
    for layer in (joined, trellis(3.5, "mul1", 330, 100), trellis(3, "mcg", 130, 4200)):
        for m in (1, 3, 13, 50, 130):
            layer(random(BF16, m, layer.in_features))
        # Not through a large batch, since racecheck reports hazards in cuBLAS's own kernels.
        trellis_linear.expand(layer.codes, layer.suh, layer.floats("svh"), layer.parts, layer.book, BF16)
    for book in ("mul1", "mcg"):
        up, down = ([trellis(3, book, n, k) for _ in range(count)] for n, k, count in ((128, 384, 10), (384, 128, 5)))
        mixture = PackedExperts(ExpertLinear(up, 5), ExpertLinear(down, 5), "silu")
        for tokens in (1, 7, 45):
            choices = torch.randint(-1, 6, (tokens, 2), device="cuda")
            mixture(random(BF16, tokens, 384), choices, random(BF16, tokens, 2))
    for bits in (1, 3, 8):  # rings of 8 positions, since racecheck is too slow for 256
        viterbi.search(random(INT8, 2, 8).int().abs() * 16, bits)


def decoding() -> None:
    norm, rows = pointwise.Norm(random(BF16, 8640), 1e-5), random(BF16, 3, 8640)
    ternary(2330, 8640).from_rounded(random(INT8, 1, 8640), random(torch.float32, 1), BF16)
    argmax(random(BF16, 3, 32002))
    routing.score(*random(BF16, 2, 3, 1160), pointwise.Norm(random(BF16, 1160), 1e-5), random(BF16, 70, 1160))
    pointwise.gated(pointwise.rms_norm(rows, norm, branch_gain=norm.weight, residual=rows).values, "silu")
    pointwise.rms_norm(random(BF16, 3, 2 * 8640), norm, gate="silu", codes=torch.int8)
    routing.choose(random(BF16, 3, 70), 6, renormalise=False)
    for window, capacity in ((None, 5000), (150, 300)):
        slot, starts = torch.zeros(1, dtype=torch.long, device="cuda"), torch.arange(2, device="cuda")
        heads = attention.Heads(4, 2, 100, 0.1, window, (pointwise.Norm(random(BF16, 100), 1e-5, 1),) * 2)
        cache = attention.AttentionCache(heads, slot, starts, capacity, BF16)
        cache.prefill(random(BF16, 2, 299, 800), *random(BF16, 2, 2, 299, 100), None)
        for place in (1, 299):
            slot.fill_(place)
            cache.decode(random(BF16, 2, 1, 800), *random(BF16, 2, 2, 1, 100))


@mock.patch.object(persistent, "multiprocessors", lambda device: 16)  # racecheck is too slow for all of them
def whole_steps() -> None:
    """With more pieces than the ring has slots, in pages that the pieces straddle."""
    heads, numbers = attention.Heads(8, 4, 100, 0.1), torch.tensor([[1100], [3], [70]], device="cuda")
    table = torch.arange(300, dtype=torch.int32, device="cuda").flip(0)
    pages = persistent.Pages(random(BF16, 2, 300, 4, 16, 208), table, *numbers)
    for build in (ternary, partial(weight_only, 4, 32, True)):
        shapes = (1600, 416), (416, 800), (2 * 3424, 416), (416, 3424)
        products = (persistent.Product(pointwise.Norm(random(BF16, k), 1e-5), build(n, k)) for n, k in shapes)
        if persistent.takes(blocks := [persistent.Block(*products, heads, "silu")] * 2, BF16):
            persistent.decode(blocks, random(BF16, 1, 416), *random(BF16, 2, 50), pages)


if __name__ == "__main__":
    with torch.no_grad():
        decoding()
        products()
        trellis_codes()
        whole_steps()
    torch.cuda.synchronize()
    print("Every kernel ran.")
