"""NVRTC needs no GPU, so every kernel is compiled wherever the tests run."""

import os
import sys

import pytest
import torch

from lowbit_kernels import (
    KernelError,
    activations,
    argmax,
    attention,
    compiler,
    feedback,
    fp4,
    persistent,
    pointwise,
    product,
    rounding,
    routing,
    sparse24,
    tiled,
    trellis_linear,
    unpacking,
    viterbi,
    w2a8,
    weight_only,
)
from lowbit_kernels.tiling import (
    choose_block,
    choose_expert_block,
    choose_expert_tiling,
    choose_few_rows,
    choose_tiling,
    prefers_tiled,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux only")

BF16, FP16, FP32, INT8, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.int8, torch.float8_e4m3fn
WEIGHT_ONLY = [
    (weight_only.codec(BF16, "INT4", BF16, 128, False), BF16),
    (weight_only.codec(FP16, "INT4", FP16, 32, True), FP16),
    (weight_only.codec(BF16, "INT8", FP32, 64, True), BF16),
    (weight_only.codec(FP16, "INT8", FP16, 16, False), FP16),
    (weight_only.codec(BF16, "FP8", BF16, 0, False), BF16),
    (weight_only.codec(FP16, "INT2", FP16, 64, True), FP16),
    (weight_only.codec(BF16, "INT3", BF16, 128, False), BF16),
    (weight_only.codec(BF16, "INT4", BF16, 64, False, offsets=True), BF16),
    (fp4.codec(BF16, 16), BF16),
    (fp4.codec(FP16, 32), FP16),
]
CODECS = [
    *WEIGHT_ONLY,
    (w2a8.CODEC, BF16),
    (sparse24.codec(BF16), BF16),
    (sparse24.codec(FP16), FP16),
    (sparse24.codec(INT8), FP16),
    (sparse24.codec(FP8), BF16),
]
SMALL = rounding.rounding_kernel(BF16, INT8)


def kernels(arch):
    for codec, dtype in CODECS:
        if codec.activations != FP8 or arch >= 89:
            for m in (1, 32):
                rounds = m == 1 and codec.activations is not None
                yield product.kernel(codec, dtype, choose_tiling(codec, m, 256, 32, 132), ragged=m > 1, rounds=rounds)
            blocks = {choose_block(m, 8192, 4096, 132)[0] for m in (32, 64, 2048) if prefers_tiled(codec, m, arch)}
            yield from (tiled.kernel(codec, dtype, block) for block in sorted(blocks, key=str))
    for codec, dtype in (CODECS[0], CODECS[-2]):
        yield product.kernel(codec, dtype, choose_expert_tiling(codec, 8, 4096, 16, 132), False, False, experts=True)
        if prefers_tiled(codec, 32, arch):
            yield tiled.kernel(codec, dtype, choose_expert_block(codec, 32), experts=True)
    yield from (routing.DISPATCH_KERNEL, routing.combine_kernel(BF16, FP32, 8))
    yield from (unpacking.expand_kernel(codec) for codec, _ in WEIGHT_ONLY)
    yield from (SMALL, feedback.KERNEL)
    yield pointwise.norm_kernel(BF16, INT8, 8640, "silu", branch_norm=False, residual=False)
    yield pointwise.norm_kernel(FP16, FP16, 2560, None, branch_norm=True, residual=True)
    yield from (
        routing.score_kernel(BF16, 2048),
        routing.choose_kernel(BF16, 128),
        pointwise.gate_kernel(FP16, "silu"),
        argmax.KERNEL,
        attention.store_kernel(BF16, 100),
    )
    yield attention.attend_kernel(BF16, 100, cluster=arch == 90, resident=2 if arch == 90 else 3)
    yield from (activations.kernel(BF16, "fp4", 16, "e4m3"), activations.kernel(FP16, "fp8", 32, "e8m0"))
    yield from (activations.kernel(BF16, "int8", 0, "input"), activations.kernel(FP16, "fp8", 0, "fixed"))
    yield trellis_linear.few_rows_kernel(BF16, 1024, 4, choose_few_rows(4, 256, 32, 132), experts=False)
    yield trellis_linear.few_rows_kernel(FP16, 768, 1, choose_few_rows(1, 768, 16, 132), experts=True)
    yield from (trellis_linear.input_kernel(BF16, arch == 90), trellis_linear.output_kernel(FP16, 4), viterbi.kernel(4))
    if arch == 80:
        codec = trellis_linear.codec("mcg", 768)
        yield product.kernel(codec, FP32, choose_tiling(codec, 8, 256, 32, 132), ragged=False, rounds=False)
        yield trellis_linear.expand_kernel(FP16, trellis_linear.codec("3inst", 1280))
    if arch == 90:
        yield tiled.kernel(trellis_linear.codec("mul1", 896, True), BF16, tiled.Block(2, 1, 64, 2))
        yield persistent.kernel(BF16, w2a8.CODEC, "silu", 3200, 8640, attention.Heads(32, 32, 100, 1), 26, 132)
        yield persistent.kernel(FP16, WEIGHT_ONLY[1][0], "relu2", 4096, 14336, attention.Heads(32, 8, 128, 1), 160, 114)
    if arch >= 89:
        yield rounding.rounding_kernel(FP16, FP8)


@pytest.mark.parametrize(
    ("kernel", "arch"),
    [pytest.param(k, arch, id=f"sm_{arch}-{k.instance}") for arch in (80, 90) for k in kernels(arch)],
)
def test_compiles(kernel, arch):
    binary = compiler.compile_kernel(kernel, arch)
    assert binary.cubin.startswith(b"\x7fELF")
    assert binary.symbol in binary.cubin


@pytest.mark.skipif("EXPECTED_NVRTC" not in os.environ, reason="`make cuda12` asks for one version of NVRTC")
def test_the_compiler_is_the_one_asked_for():
    assert ".".join(map(str, compiler.nvrtc_version())) == os.environ["EXPECTED_NVRTC"]


def test_the_cache_is_used_and_a_damaged_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWBIT_CACHE", str(tmp_path))
    first = compiler.build(SMALL, 90)
    with monkeypatch.context() as patch:
        patch.delattr(compiler, "compile_kernel")
        assert compiler.build(SMALL, 90) == first
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert compiler.build(SMALL, 90) == first


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LOWBIT_CACHE", str(tmp_path / "file" / "cache"))
    assert compiler.build(SMALL, 80).cubin.startswith(b"\x7fELF")


def test_a_failure_carries_the_compilers_words():
    with pytest.raises(KernelError, match=r"no_such_kernel.* is undefined"):
        compiler.compile_kernel(compiler.Kernel("rounding.cuh", "no_such_kernel"), 90)
