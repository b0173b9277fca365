"""EXL3 trellis codes times 16-bit activations, between two Hadamard rotations (`cuda/trellis.cu`)."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from lowbit_kernels import tiling
from lowbit_kernels.codec import Codec, Operands, OwnerOperands, Packed, RouteOperands
from lowbit_kernels.compiler import Kernel
from lowbit_kernels.launcher import CUDA_TYPES, architecture, launch, multiprocessors, pointer
from lowbit_kernels.layout import TILE_ROWS, aligned
from lowbit_kernels.ops import PackedLinear, define
from lowbit_kernels.product import launch_product, launch_routed
from lowbit_kernels.routing import Routes
from lowbit_kernels.tiled import launch_tiled
from lowbit_kernels.trellis import BLOCK, check_book, decode, rate, swap_pairs
from lowbit_kernels.unpacking import LARGEST_UNTILED_BATCH

_BOOKS = {"mul1": "MUL1", "mcg": "MCG", "3inst": "INST3"}
_INPUT_THREADS, _OUTPUT_THREADS = 512, 128
_FEW_ROWS = 4  # whose high and low bytes fill the 8 columns of a tensor core
_LARGEST_TILED_BATCH = 512  # above it, decoding the matrix once for cuBLAS is faster


class TrellisLinear(PackedLinear):
    """A layer from the tensors of an EXL3 checkpoint, which `trellis.py` describes.

    `shape` is the outputs and inputs before they were padded to multiples of 128. Layers that are `joined` keep their
    own `suh`: the input is then rotated once for each of these parts.
    """

    codes: Tensor
    suh: Tensor  # float16 kept as int16, [parts, inputs]
    svh: Tensor  # float32 kept as int32
    parts: Tensor  # the part that each 128 outputs belong to
    joins_at = BLOCK

    def __init__(
        self,
        trellis: Tensor,
        suh: Tensor,
        svh: Tensor,
        bias: Tensor | None = None,
        *,
        book: str = "mul1",
        shape: tuple[int, int] | None = None,
    ) -> None:
        check_book(book)
        bits, k, n = rate(trellis), 16 * trellis.shape[0], 16 * trellis.shape[1]
        outputs, inputs = shape or (n, k)
        if (outputs + -outputs % BLOCK, inputs + -inputs % BLOCK) != (n, k):
            raise ValueError(f"the trellis holds {[n, k]} weights, not {[outputs, inputs]} padded to multiples of 128")
        for name, scales, size in (("suh", suh, k), ("svh", svh, n)):
            if (scales.dtype, scales.shape) != (torch.float16, (size,)):
                raise ValueError(f"{name} is {scales.dtype} {[*scales.shape]}, not float16 [{size}]")
            if not scales.isfinite().all():
                raise ValueError(f"{name} holds NaN or infinity")
        if bias is not None and bias.shape == (n,):
            bias = bias[:outputs]
        super().__init__(trellis.new_empty(()).expand(outputs, inputs), bias)
        self.bits, self.book, self._widest = bits, book, 2 * BLOCK
        # The largest of suh moves to the top of float16's range, so that the kernel knows its size.
        gain = 2.0 ** (16 - int(suh.float().abs().max().frexp().exponent))
        self.hold(
            codes=_repack(trellis),
            suh=(suh.float() * gain).half().view(torch.int16)[None],
            parts=torch.zeros(n // BLOCK, dtype=torch.int32),
        )
        self.hold_floats(svh=svh.float() / gain)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        padding = -self.out_features % BLOCK
        if padding and bias is not None:
            bias = pad(bias, (0, padding))
        y: Tensor = _op(x, self.codes, self.suh, self.floats("svh"), self.parts, bias, self.book, self._widest)
        return y[:, : self.out_features].contiguous()

    def multiply_routed(self, rows: Tensor, routes: Routes, settled: bool) -> Tensor:
        """`ExpertLinear`'s product on a GPU, for a layer that joins all the experts."""
        total, n, svh = routes.choices.numel(), self.out_features // routes.experts, self.svh.view(torch.float32)
        bias, code_bytes = self.bias_as(rows.dtype), self.codes.shape[2]
        if routes.places is None and self.book == "mul1":
            sums = _few_rows(rows, self.codes, self.suh, self.parts, routes, settled)
            return _rotate_outputs(sums, svh, None, bias, rows.dtype, routes)
        tiled = tiling.prefers_tiled(codec(self.book, code_bytes), routes.batch_size, architecture(rows.device))
        rotated, x_scales = _rotate_inputs(rows, self.suh, tiled, routes)
        y = rows.new_empty(total, n, dtype=rows.dtype if tiled else torch.float32)
        weights = Packed(codec(self.book, code_bytes, tiled), self.codes, svh, self.parts)
        launch_routed(weights, rotated, x_scales, bias if tiled else None, y, routes, settled=True)
        return y if tiled else _rotate_outputs(y[None], svh, x_scales, bias, rows.dtype, routes)

    def dense(self, dtype: torch.dtype) -> Tensor:
        """The weights, decoded anew."""
        svh = self.svh.view(torch.float32)
        if self.codes.is_cuda:
            whole = expand(self.codes, self.suh, svh, self.parts, self.book, dtype)
        else:
            whole = _expand_twin(self.codes, self.suh, svh, self.parts, self.book).to(dtype)
        return whole[: self.out_features, : self.in_features]

    def with_buffers(self, out_features: int, **buffers: Tensor | None) -> Self:
        if (parts := buffers.get("parts")) is not None:  # one expert's, from a stack
            buffers["parts"] = parts - parts[0]
        return super().with_buffers(out_features, **buffers)

    def hold_joined(self, layers: Sequence[Self]) -> None:
        super().hold_joined(layers)
        first = [sum(len(earlier.suh) for earlier in layers[:i]) for i in range(len(layers))]
        self.hold(parts=torch.cat([layer.parts + part for layer, part in zip(layers, first, strict=True)]))
        paired = torch.equal(self.parts[:-1:2], self.parts[1::2])
        self._widest = 2 * BLOCK if paired else BLOCK  # a block of the kernel reads one part's input


def _rounds(words: int) -> list[int]:
    """How many of its words each lane loads at a time."""
    return [4] * (words // 4) + [size for size in (2, 1) if words & size]


def _repack(trellis: Tensor) -> Tensor:
    """uint8 [tiles, steps, bytes]. Of a step's 8 rings, lane 4g + t gets the g-th eighth of rings t and t + 4."""
    tiles, words = trellis.shape[1], trellis.shape[2] // 8
    eighths = swap_pairs(trellis).view(-1, 2, 4, tiles, 8, words).permute(3, 0, 4, 2, 1, 5)
    lanes = swap_pairs(eighths.reshape(tiles, -1, 32, 2 * words)).contiguous().view(torch.int32)
    return torch.cat([part.flatten(2) for part in lanes.split(_rounds(words), 3)], 2).view(torch.uint8)


def _restore(codes: Tensor) -> Tensor:
    """The inverse of `_repack`."""
    tiles, words = len(codes), codes.shape[2] // 128
    rounds = codes.view(torch.int32).split([32 * size for size in _rounds(words)], 2)
    lanes = swap_pairs(torch.cat([part.unflatten(2, (32, -1)) for part in rounds], 3).view(torch.int16))
    return swap_pairs(lanes.view(tiles, -1, 8, 4, 2, words).permute(1, 4, 3, 0, 2, 5).reshape(-1, tiles, 8 * words))


@functools.cache
def codec(book: str, code_bytes: int, tiled: bool = False) -> Codec:
    name = f"Trellis<{_BOOKS[book]},{code_bytes // 128},{int(tiled)}>"
    return Codec("trellis.cu", name, code_bytes, slow_to_unpack=True)


def few_rows_kernel(dtype: torch.dtype, code_bytes: int, rows: int, shape: tiling.Tiling, experts: bool) -> Kernel:
    numbers = code_bytes // 128, rows, shape.tiles, shape.warps, shape.resident, shape.unroll, int(experts)
    return Kernel("trellis.cu", f"few_rows<{CUDA_TYPES[dtype]},{','.join(map(str, numbers))}>")


def input_kernel(dtype: torch.dtype, tiled: bool) -> Kernel:
    return Kernel("rotations.cu", f"rotate_inputs<{CUDA_TYPES[dtype]},{_INPUT_THREADS},{int(tiled)}>")


def output_kernel(dtype: torch.dtype, splits: int) -> Kernel:
    return Kernel("rotations.cu", f"rotate_outputs<{CUDA_TYPES[dtype]},{_OUTPUT_THREADS},{splits}>")


def expand_kernel(dtype: torch.dtype, codec: Codec) -> Kernel:
    return Kernel("rotations.cu", f"expand_rotated<{codec.name},{CUDA_TYPES[dtype]}>")


def _owners(routes: Routes | None) -> OwnerOperands:
    if routes is None:
        return OwnerOperands()
    return OwnerOperands(pointer(routes.row_experts), routes.row_experts.itemsize // 4, routes.experts)


def _rotate_inputs(x: Tensor, suh: Tensor, tiled: bool, routes: Routes | None = None) -> tuple[Tensor, Tensor]:
    """(x * suh) H for each part, as float16 [parts x M, K] in a kernel's order of columns, and a scale for each row.

    With `routes`, there is a row for each choice, with its expert's `suh`.
    """
    x, k = aligned(x), suh.shape[1]
    m, parts = (routes.choices.numel(), len(suh) // routes.experts) if routes else (len(x), len(suh))
    rotated, scales = x.new_empty(parts * m, k, dtype=torch.float16), x.new_empty(m, dtype=torch.float32)
    across = min(-(-k // (8 * _INPUT_THREADS)), -(-4 * multiprocessors(x.device) // (m * parts)))
    sizes = map(ctypes.c_int, (x.shape[1], k, m // len(x)))
    arguments = [*map(pointer, (x, suh, rotated, scales)), *sizes, _owners(routes)]
    launch(input_kernel(x.dtype, tiled), x.device, (m, across, parts), _INPUT_THREADS, arguments)
    return rotated, scales


def _rotate_outputs(
    sums: Tensor,
    svh: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    routes: Routes | None = None,
) -> Tensor:
    splits, m, n = sums.shape
    y = sums.new_empty(m, n, dtype=dtype)
    arguments = [*map(pointer, (sums, svh, scales, bias, y)), ctypes.c_int(n), _owners(routes)]
    launch(output_kernel(dtype, splits), y.device, (m, -(-n // (4 * _OUTPUT_THREADS))), _OUTPUT_THREADS, arguments)
    return y


def _few_rows(
    x: Tensor, codes: Tensor, suh: Tensor, parts: Tensor, routes: Routes | None = None, settled: bool = False
) -> Tensor:
    """((x * suh) H) Q, as float32 [splits of K, M, N]. With `routes`, each choice is a product of one row."""
    x, (tiles, steps, code_bytes) = aligned(x), codes.shape
    rows, products, where = len(x), 1, RouteOperands()
    if routes:
        rows, products, tiles = 1, routes.choices.numel(), tiles // routes.experts
        where = RouteOperands(None, pointer(routes.choices), routes.experts, settled)
    shape = tiling.choose_few_rows(rows, products * tiles, steps, multiprocessors(x.device))
    sums = x.new_empty(-(-steps // shape.warps), products * rows, tiles * TILE_ROWS, dtype=torch.float32)
    sizes = len(x), sums.shape[2], suh.shape[1]
    operands = Operands(*map(pointer, (codes, suh, parts, x, None, None, sums)), *sizes, where)
    kernel = few_rows_kernel(x.dtype, code_bytes, rows, shape, experts=bool(routes))
    grid = len(sums), tiles // shape.tiles, products
    launch(kernel, x.device, grid, 32 * shape.warps, [operands, ctypes.c_int(x.shape[1])])
    return sums


def expand(codes: Tensor, suh: Tensor, svh: Tensor, parts: Tensor, book: str, dtype: torch.dtype) -> Tensor:
    """The weights [N, K], with their rotations and scales."""
    n, k, kernel = len(svh), suh.shape[1], expand_kernel(dtype, codec(book, codes.shape[2]))
    dense = codes.new_empty(n, k, dtype=dtype)
    operands = Operands(*map(pointer, (codes, svh, parts, None, None, None, dense)), 0, n, k)
    launch(kernel, dense.device, (k // BLOCK, n // BLOCK), 256, [operands, pointer(suh)], shared_bytes=4 * BLOCK**2)
    return dense


def _cuda(
    x: Tensor, codes: Tensor, suh: Tensor, svh: Tensor, parts: Tensor, bias: Tensor | None, book: str, widest: int
) -> Tensor:
    m, n, k, code_bytes = len(x), len(svh), suh.shape[1], codes.shape[2]
    tiled = tiling.prefers_tiled(codec(book, code_bytes), m, architecture(x.device))
    if m == 0:
        return x.new_empty(m, n)
    if m <= _FEW_ROWS and book == "mul1":
        return _rotate_outputs(_few_rows(x, codes, suh, parts), svh, None, bias, x.dtype)
    if m > (_LARGEST_TILED_BATCH if tiled else LARGEST_UNTILED_BATCH):
        return linear(x, expand(codes, suh, svh, parts, book, x.dtype)[:, : x.shape[1]], bias)
    rotated, x_scales = _rotate_inputs(x, suh, tiled)
    y = x.new_empty(m, n, dtype=x.dtype if tiled else torch.float32)
    operands = Operands(*map(pointer, (codes, svh, parts, rotated, x_scales, bias if tiled else None, y)), m, n, k)
    if tiled:
        block, splits = tiling.choose_block(m, n, k, multiprocessors(x.device), (BLOCK, widest))
        launch_tiled(codec(book, code_bytes, tiled), block, splits, operands, (codes, None, None, rotated), y.dtype)
        return y
    launch_product(codec(book, code_bytes), operands, codes, y.dtype)
    return _rotate_outputs(y[None], svh, x_scales, bias, x.dtype)


def _expand_twin(codes: Tensor, suh: Tensor, svh: Tensor, parts: Tensor, book: str) -> Tensor:
    sizes = parts.bincount() * BLOCK
    trellises = map(_restore, codes.split((sizes // TILE_ROWS).tolist()))
    by_part = zip(trellises, suh.view(torch.float16), svh.split(sizes.tolist()), strict=True)
    return torch.cat([decode(*tensors, book) for tensors in by_part])


def _twin(
    x: Tensor, codes: Tensor, suh: Tensor, svh: Tensor, parts: Tensor, bias: Tensor | None, book: str, widest: int
) -> Tensor:
    y = x.float() @ _expand_twin(codes, suh, svh, parts, book)[:, : x.shape[1]].t()
    return (y if bias is None else y + bias).to(x.dtype)


_op = define(
    "trellis(Tensor x, Tensor codes, Tensor suh, Tensor svh, Tensor parts, Tensor? bias, str book, int widest)"
    " -> Tensor",
    cuda=_cuda,
    twin=_twin,
    meta=lambda x, codes, suh, svh, *_: x.new_empty(x.shape[0], len(svh)),
)
