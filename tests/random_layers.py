"""Random layers with their weights in float64, and the check that holds one to the other."""

import torch

from lowbit_kernels import FP4Linear, WeightOnlyLinear, fake_quantize, rounding_twin

BF16, FP16, FP32, INT8, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.int8, torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu
E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], dtype=torch.float64)
BATCHES = (1, 3, 8, 9, 16, 17, 50, 300)
# Tiny, ragged and real sizes. On a GPU the large ones reach the tilings that big models use.
SHAPES = [(1, 4), (17, 100), (192, 576), (330, 960), (64, 3200), (48, 8640)]
LARGE = [(4096, 4096), (6144, 1024), (28672, 512), (3200, 8640)]
TALL = (28672, 4096)
TOLERANCE = {BF16: 1.2e-2, FP16: 1.5e-3}


def shapes(device):
    return SHAPES + LARGE * (device == "cuda")


def integers(bits, *shape, device):
    return torch.randint(-(1 << bits - 1), 1 << bits - 1, shape, dtype=INT8, device=device)


def eight_bit(dtype, *shape, device):
    if dtype == INT8:
        return integers(8, *shape, device=device)
    return (torch.randn(shape, device=device) * 100).clamp(-448, 448).to(FP8)


def signed_scales(*shape, device):
    return (torch.rand(shape, device=device) + 0.5) * torch.randn(shape, device=device).sign() * 2e-3


def two_of_four(n, k, device):
    return (torch.rand(n, k // 4, 4, device=device).argsort(-1) < 2).view(n, k)


def assert_matches(layer, weights, dtype, rounded_to=None, input_scale=None, batches=BATCHES):
    """Each output is within rounding error of float64, judged by its own row's size."""
    for m in batches:
        x = torch.randn(m, weights.shape[1], device=weights.device).to(dtype)
        activations = getattr(layer, "activations", None)
        seen = (fake_quantize(x.cpu(), activations, input_scale).to(x.device) if activations else x).double()
        if rounded_to:
            codes, scales = rounding_twin(x, rounded_to, input_scale)
            seen = codes.double() * scales.double()[:, None]
        expected = seen @ weights.t() + (0 if layer.bias is None else layer.bias.to(dtype).double())
        y = layer(x)
        assert (y.shape, y.dtype) == (expected.shape, dtype)
        error = (y.double() - expected).abs() / (expected.abs() + weights.norm(dim=1) + 1e-4)
        coarse = rounded_to == FP8 and m > 8  # Hopper's FP8 tensor cores sum with fewer bits than float32 has
        assert error.max() < TOLERANCE[BF16 if coarse else dtype], f"batch {m}, weights {list(weights.shape)}"


def assert_replays(layers, x):
    """A CUDA graph of the layers in a row, whose launches overlap, gives what they give one at a time."""

    def run(between):
        y = x
        for layer in layers:
            y = layer(y)
            between()
        return y

    run(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run(lambda: None)
    for _ in range(5):
        x.normal_()
        graph.replay()
        assert torch.equal(captured, run(torch.cuda.synchronize))


def weight_only(bits, n, k, group, asymmetric, scale_dtype, device, **options):
    codes = eight_bit(FP8, n, k, device=device) if bits == "fp8" else integers(bits, n, k, device=device)
    scales = signed_scales(n, k // group, device=device).to(scale_dtype)
    zeros = integers(bits, n, k // group, device=device) if asymmetric else None
    values = codes.double().view(n, -1, group) - (zeros.double()[..., None] if asymmetric else 0)
    bias = torch.randn(n, device=device) / 8 if n % 3 == 0 else None
    layer = WeightOnlyLinear(codes, scales, zeros, bias, bits=8 if bits == "fp8" else bits, **options)
    return layer, (values * scales.double()[..., None]).view(n, k)


def affine(bits, n, k, group, scale_dtype, device):
    codes = torch.randint(1 << bits, (n, k), dtype=torch.uint8, device=device)
    scales = signed_scales(n, k // group, device=device).to(scale_dtype)
    offsets = (scales * torch.rand(scales.shape, device=device) * -(2**bits)).to(scale_dtype)
    weights = codes.double().view(n, -1, group) * scales[..., None] + offsets[..., None]
    bias = torch.randn(n, device=device) / 8 if n % 3 == 0 else None
    return WeightOnlyLinear(codes, scales, None, bias, bits=bits, offsets=offsets), weights.view(n, k)


def powers_of_two(*shape, device):
    return torch.randint(112, 122, shape, dtype=torch.uint8, device=device).view(E8M0)


def fp4(group, n, k, device, **options):
    """NVFP4 for groups of 16, and MXFP4 for 32."""
    codes = torch.randint(16, (n, k), dtype=torch.uint8, device=device)
    if group == 16:
        scales, global_scale = eight_bit(FP8, n, k // 16, device=device), (1 + torch.rand(1, device=device)) * 1e4
    else:
        scales, global_scale = powers_of_two(n, k // 32, device=device), None
    bias = torch.randn(n, device=device) / 8 if n % 3 == 0 else None
    weights = E2M1.to(device)[codes.long()] * scales.double().repeat_interleave(group, 1)
    layer = FP4Linear(codes, scales, bias, global_scale=global_scale, **options)
    return layer, weights if global_scale is None else weights / global_scale.double()
