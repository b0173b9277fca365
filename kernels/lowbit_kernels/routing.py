"""Send tokens to the experts that they chose, and add up what comes back (`cuda/routing.cu`)."""

import ctypes
from dataclasses import dataclass

import torch
from torch import Tensor

from lowbit_kernels import pointwise, tiling
from lowbit_kernels.compiler import Kernel
from lowbit_kernels.errors import UnsupportedError
from lowbit_kernels.launcher import CUDA_TYPES, launch, multiprocessors, pointer
from lowbit_kernels.layout import aligned
from lowbit_kernels.ops import HALF_TYPES, define

MOST_EXPERTS = 8192  # their counts lie in shared memory
MOST_CHOICES = 32  # that `choose` makes for a token: one for each lane
_SCORE_WARPS, _DISPATCH_WARPS, _COMBINE_THREADS = 8, 16, 128
_MOST_SCORED, _WIDEST_SCORED = 16, 8192  # tokens and their width: past these, a norm and cuBLAS do better
DISPATCH_KERNEL = Kernel("routing.cu", f"dispatch<{_DISPATCH_WARPS}>")


@dataclass(frozen=True)
class Routes:
    """An expert product has a row for each of the tokens' choices. This says in which order.

    A few rows stay in the order of `choices`, and have no `places` or `batches`. More are sorted by expert, and cut
    into batches that have one expert each. Rows that chose no expert are never computed.
    """

    choices: Tensor  # int64 [tokens, top_k]
    experts: int
    row_experts: Tensor  # the expert of each row
    places: Tensor | None = None  # the row of each choice
    batches: Tensor | None = None  # `Batch` in cuda/routes.cuh; as many as any choices could need, the last ones empty
    batch_size: int = 1


def score(x: Tensor, residual: Tensor, norm: pointwise.Norm, router: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The norm of `x` + `residual`, its logits by the `router` [experts, width], and that sum."""
    (tokens, width), experts = x.shape, len(router)
    if not x.is_cuda or tokens > _MOST_SCORED or width > _WIDEST_SCORED:
        y, _, total = pointwise.rms_norm(x, norm, residual=residual)
        return y, torch.nn.functional.linear(y, router), total
    x, residual, router = x.contiguous(), residual.contiguous(), router.contiguous()
    y, logits, total = torch.empty_like(x), x.new_empty(tokens, experts), torch.empty_like(x)
    rows = pointwise.RowOperands(*map(pointer, (x, residual, None, norm.weight, total)), width // 8, *norm[1:])
    arguments = [rows, *map(pointer, (router, y, logits)), ctypes.c_int(experts)]
    launch(score_kernel(x.dtype, width), x.device, (-(-experts // _SCORE_WARPS), tokens), 32 * _SCORE_WARPS, arguments)
    return y, logits, total


def score_kernel(dtype: torch.dtype, width: int) -> Kernel:
    return Kernel("routing.cu", f"score<{CUDA_TYPES[dtype]},{_SCORE_WARPS},{-(-width // 256)}>")


def choose(logits: Tensor, top_k: int, renormalise: bool) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` experts by its `logits` [tokens, experts], and their softmax weights in float32.

    With `renormalise`, a token's weights add up to one. Ties go to the lowest index.
    """
    tokens, experts = logits.shape
    if not logits.is_cuda or top_k > MOST_CHOICES:
        choices = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        weights = logits.float().softmax(1).gather(1, choices)
        return choices, weights / weights.sum(1, keepdim=True) if renormalise else weights
    logits = logits.contiguous()
    choices, weights = (logits.new_empty(tokens, top_k, dtype=dtype) for dtype in (torch.long, torch.float32))
    arguments = [*map(pointer, (logits, choices, weights)), *map(ctypes.c_int, (experts, top_k, renormalise))]
    launch(choose_kernel(logits.dtype, experts), logits.device, (tokens, 1), 32, arguments)
    return choices, weights


def choose_kernel(dtype: torch.dtype, experts: int) -> Kernel:
    return Kernel("routing.cu", f"choose<{CUDA_TYPES[dtype]},{-(-experts // 32)}>")


def dispatch(x: Tensor, choices: Tensor, experts: int) -> tuple[Tensor, Routes]:
    """The input of an `ExpertLinear`, for tokens `x` [tokens, K] and their experts `choices` [tokens, top_k].

    A choice outside 0 to `experts` - 1 stands for no expert.
    """
    if x.ndim != 2 or choices.ndim != 2 or len(x) != len(choices) or choices.shape[1] == 0:
        raise ValueError(f"expected tokens [T, K] and choices [T, top_k], not {[*x.shape]} and {[*choices.shape]}")
    if choices.is_floating_point() or choices.device != x.device:
        raise ValueError(f"the choices must be integers on {x.device}, not {choices.dtype} on {choices.device}")
    if not 0 < experts <= MOST_EXPERTS:
        raise UnsupportedError(f"the kernels take 1 to {MOST_EXPERTS} experts, not {experts}")
    choices = choices.long().contiguous()
    batch_size = tiling.choose_batch_size(len(x), choices.shape[1], experts)
    if batch_size == 1:
        return x, Routes(choices, experts, choices.view(-1))
    rows, row_experts, places, batches = (_sort if x.dtype in HALF_TYPES else _sort_twin)(
        x, choices, experts, batch_size
    )
    return rows, Routes(choices, experts, row_experts, places, batches, batch_size)


def combine(rows: Tensor, routes: Routes, weights: Tensor) -> Tensor:
    """[tokens, N]: the sum of each token's `rows`, times its `weights` [tokens, top_k]."""
    if rows.ndim != 2 or len(rows) != routes.choices.numel() or weights.shape != routes.choices.shape:
        shapes = f"rows {[*rows.shape]} and weights {[*weights.shape]}"
        raise ValueError(f"{shapes} do not fit choices {[*routes.choices.shape]}")
    if not rows.device == weights.device == routes.choices.device:
        raise ValueError(f"the rows and weights must be on {routes.choices.device}, as the routes are")
    weights = weights if weights.dtype == rows.dtype else weights.float()
    run = _combine if rows.dtype in HALF_TYPES else _combine_twin
    y: Tensor = run(rows, routes.choices, routes.places, weights, routes.experts)
    return y


def _sort_meta(x: Tensor, choices: Tensor, experts: int, batch_size: int) -> tuple[Tensor, ...]:
    total = choices.numel()
    used = min(total, experts)  # each may end with a batch of one row
    shapes = (total,), (total,), (used + (total - used) // batch_size, 4)
    return x.new_empty(total, x.shape[1]), *(x.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _sort_twin(x: Tensor, choices: Tensor, experts: int, batch_size: int) -> tuple[Tensor, ...]:
    row_experts, order = choices.where((choices >= 0) & (choices < experts), experts).view(-1).sort(stable=True)
    ends = row_experts.bincount(minlength=experts)[:experts].cumsum(0).tolist()
    batches = [
        (expert, first, min(first + batch_size, end), first)
        for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
        for first in range(start, end, batch_size)
    ]
    table = _sort_meta(x, choices, experts, batch_size)[-1]
    table.copy_(torch.tensor(batches + [(experts, *[ends[-1]] * 3)] * (len(table) - len(batches))))
    return x[order // choices.shape[1]], row_experts.int(), order.argsort().int(), table


def _sort_cuda(x: Tensor, choices: Tensor, experts: int, batch_size: int) -> tuple[Tensor, ...]:
    tokens, total = aligned(x), choices.numel()
    rows, row_experts, places, batches = _sort_meta(tokens, choices, experts, batch_size)
    sizes = total, choices.shape[1], tokens.shape[1] // 8, batch_size, len(batches)
    arguments = [*map(pointer, (tokens, choices, rows, places, row_experts, batches)), *map(ctypes.c_int, sizes)]
    shares = max(1, min(total // _DISPATCH_WARPS, 4 * multiprocessors(x.device)) // experts)
    launch(DISPATCH_KERNEL, x.device, (experts + 1, shares), 32 * _DISPATCH_WARPS, arguments, 4 * (experts + 1))
    return rows[:, : x.shape[1]].contiguous(), row_experts, places, batches


def _combine_twin(rows: Tensor, choices: Tensor, places: Tensor | None, weights: Tensor, experts: int) -> Tensor:
    terms: Tensor = (rows if places is None else rows[places]).unflatten(0, choices.shape) * weights[..., None].float()
    return terms.where(((choices >= 0) & (choices < experts))[..., None], 0).sum(1).to(rows.dtype)


def combine_kernel(dtype: torch.dtype, weights: torch.dtype, top_k: int) -> Kernel:
    return Kernel("routing.cu", f"combine<{CUDA_TYPES[dtype]},{CUDA_TYPES[weights]},{top_k},{_COMBINE_THREADS}>")


def _combine_cuda(rows: Tensor, choices: Tensor, places: Tensor | None, weights: Tensor, experts: int) -> Tensor:
    (tokens, top_k), width = choices.shape, rows.shape[1]
    rows, weights = aligned(rows), weights.contiguous()
    y, count = rows.new_empty(tokens, rows.shape[1]), rows.shape[1] // 8
    if tokens:
        arguments = [*map(pointer, (rows, choices, places, weights, y)), *map(ctypes.c_int, (count, experts))]
        grid = tokens, -(-count // _COMBINE_THREADS)
        launch(combine_kernel(rows.dtype, weights.dtype, top_k), rows.device, grid, _COMBINE_THREADS, arguments)
    return y[:, :width].contiguous()


_sort = define(
    "sort_by_expert(Tensor x, Tensor choices, int experts, int batch_size) -> (Tensor, Tensor, Tensor, Tensor)",
    cuda=_sort_cuda,
    twin=_sort_twin,
    meta=_sort_meta,
)
_combine = define(
    "combine(Tensor rows, Tensor choices, Tensor? places, Tensor weights, int experts) -> Tensor",
    cuda=_combine_cuda,
    twin=_combine_twin,
    meta=lambda rows, choices, *_: rows.new_empty(len(choices), rows.shape[1]),
)
