"""Round to a code book: to the nearest codes, or under GPTQ's feedback a group at a time (BlockLDLQ, arXiv 2402.04396).

Only the super-blocks' scales are fixed beforehand. A group tries several of its own, after feedback has moved it.
"""

import torch
from torch import Tensor

from lowbit.methods.gptq import Statistics, diagonal_blocks
from lowbit.methods.rtn import relative_importance
from lowbit.quant.ggml import CodeBook
from lowbit.quant.pieces import copied_pieces
from lowbit.quant.weights import Weights

# A group's typical scale gives its codes the root mean square of the book.
_LEAST_TRIED, _MOST_TRIED, _TRIES = 0.85, 1.5, 6  # the candidate scales, as multiples of the typical one
_HEADROOM = 1.4  # the largest scale that a super-block can store, over its largest typical one


def round_to_codebook(matrix: Tensor, grid: CodeBook, squares: Tensor | None = None) -> Weights:
    """`squares` [K] is each column's input energy."""
    importance = _importance(matrix, grid, squares)
    codes, scales = [], []
    for _, rows in copied_pieces(matrix):
        groups = _by_group(rows, grid)
        found = _round_groups(groups, _super_scales(groups, importance, grid), importance.diag_embed(), grid)
        codes.append(found[0].transpose(0, 1).to(grid.code_dtype).flatten(1))
        scales.append(found[1][..., 0].t())
    return Weights(torch.cat(codes), grid, torch.cat(scales).contiguous())


def codebook_gptq(matrix: Tensor, grid: CodeBook, inputs: Statistics | None) -> Weights:
    """Groups go in order of falling input energy."""
    if inputs is None:  # no token reached the layer
        return round_to_codebook(matrix, grid)
    size = grid.fixed_group
    solver, target = inputs.solver(size), inputs.target(matrix, size)
    supers = _super_scales(_by_group(target, grid), _importance(matrix, grid, inputs.squares), grid)
    scales = []

    def round_batch(batch: Tensor, factor: Tensor, columns: Tensor) -> Tensor:
        """With U the factor's diagonal block for a group, a difference d in its weights is the error e = d U^-1."""
        errors, identity = torch.empty_like(batch), torch.eye(size, device=factor.device)
        inverses = torch.linalg.solve_triangular(diagonal_blocks(factor, size), identity, upper=True)
        metrics, own_supers = inverses @ inverses.mT, supers[columns[::size] // size]
        for i, inverse in enumerate(inverses):
            group, later = slice(i * size, (i + 1) * size), slice((i + 1) * size, None)
            codes, scale = _round_groups(batch[None, :, group], own_supers[i, None], metrics[i, None], grid)
            errors[:, group] = error = batch[:, group].addcmul(codes[0], scale[0], value=-1) @ inverse
            batch[:, later].addmm_(error, factor[group, later], alpha=-1)
            batch[:, group] = codes[0]
            scales.append(scale[0])
        return errors

    codes = solver.sweep(target, round_batch)
    return Weights(codes.to(grid.code_dtype), grid, torch.cat(scales, 1)[:, solver.order[::size].argsort()])


def _round_groups(groups: Tensor, supers: Tensor, metrics: Tensor, grid: CodeBook) -> tuple[Tensor, Tensor]:
    """The codes and scales of `groups` [G, N, size]. A difference d costs d M d^T, for M in `metrics` [G, size, size].

    Each scale that is tried finds its codes by M's diagonal, and is judged by the whole of M.
    """
    importance = metrics.diagonal(dim1=1, dim2=2)
    tries = torch.linspace(_LEAST_TRIED, _MOST_TRIED, _TRIES, device=groups.device).view(-1, 1, 1, 1)
    scales = grid.nearest_integers(tries * (_typical_scales(groups, importance, grid) / supers)).mul_(supers)
    codes = grid.nearest((groups / scales).contiguous(), importance[:, None])
    differences = groups.addcmul(codes, scales, value=-1)
    best = (differences @ metrics).mul_(differences).sum(3, keepdim=True).min(0, keepdim=True).indices
    return codes.take_along_dim(best, 0)[0], scales.take_along_dim(best, 0)[0]


def _typical_scales(groups: Tensor, importance: Tensor, grid: CodeBook) -> Tensor:
    """[G, N, 1]. Columns count by the root of their importance, so that large weights in idle ones are not ignored."""
    shares = importance.sqrt()[..., None]
    return torch.sqrt(groups.square() @ (shares / (shares.sum(1, keepdim=True) * grid.mean_square)))


def _super_scales(groups: Tensor, importance: Tensor, grid: CodeBook) -> Tensor:
    """[G, N, 1]: for each group, the scale of its super-block."""
    largest = _typical_scales(groups, importance, grid).unflatten(0, (-1, grid.superblock)).amax(1)
    return grid.stored_supers(largest * (_HEADROOM / grid.multiples[1])).repeat_interleave(grid.superblock, 0)


def _by_group(matrix: Tensor, grid: CodeBook) -> Tensor:
    return matrix.reshape(len(matrix), -1, grid.fixed_group).transpose(0, 1).contiguous()


def _importance(matrix: Tensor, grid: CodeBook, squares: Tensor | None) -> Tensor:
    """[G, size], with a mean of about 1."""
    squares = torch.ones(matrix.shape[1], device=matrix.device) if squares is None else squares
    return relative_importance(squares).view(-1, grid.fixed_group)
