"""Round to trellis codes (QTIP, arXiv 2406.11235), with error feedback on both sides (YAQA, arXiv 2505.22988).

Scales and Hadamard rotations first make the weights look like unit Gaussians. An error E in that matrix, which is
inputs x outputs here, costs tr(E^T H E G), where H is the Hessian of the inputs and G that of the outputs.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lowbit.methods import two_sided
from lowbit.methods.gptq import Statistics, diagonal_blocks
from lowbit.quant.trellis import TrellisGrid, TrellisWeights
from lowbit_kernels import trellis, viterbi
from lowbit_kernels.trellis import BLOCK, TILE

DAMPING = 0.025  # as a share of the mean of H's diagonal
# By the number of bits: the weights' standard deviation over the code book's. More bits can afford to clip less.
_SPREADS = {1: 1.1, 2: 0.97, 3: 0.94, 4: 0.92, 5: 0.88, 6: 0.84, 7: 0.8, 8: 0.76}


def find_codes(matrix: Tensor, grid: TrellisGrid, inputs: Statistics | None) -> TrellisWeights:
    rows, columns = matrix.shape
    target = pad(inputs.target(matrix) if inputs else matrix.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    row_scales, column_scales = _scales(target, _SPREADS[grid.bits])
    target = _rotated(target.div_(row_scales[:, None]).div_(column_scales).nan_to_num_(0, 0, 0))
    if inputs is None or inputs.hessian is None:
        codes = torch.cat([_encode(strip, grid.bits)[0] for strip in target.split(BLOCK)])
    else:
        by_inputs = _block_ldl(_rotated_hessian(inputs.hessian, column_scales, DAMPING).flip(0, 1)).flip(0, 1).t()
        if inputs.outputs is None:
            codes = _by_rows_(target, by_inputs, grid.bits)
        else:
            by_outputs = _block_ldl(_rotated_hessian(torch.block_diag(*inputs.outputs), row_scales, two_sided.DAMPING))
            codes = _by_diagonals(target, by_inputs, by_outputs, grid.bits)
    return TrellisWeights(codes, grid=grid, scales=row_scales, column_scales=column_scales, shape=(rows, columns))


def _scales(matrix: Tensor, spread: float) -> tuple[Tensor, Tensor]:
    """Scales for the rows and the columns, with random signs, that leave each rotated block with this `spread`.

    An empty row or column gets zero, and so decodes exactly. The others in its block then have more room.
    """
    squares = matrix.square()
    rows = squares.mean(1)
    rows = _by_occupancy(rows / rows.mean())
    columns = squares.div_(rows[:, None]).nan_to_num_(0, 0).sum(0) / (BLOCK * rows.view(-1, BLOCK).any(1).sum())
    generator = torch.Generator().manual_seed(0)

    def signed(variances: Tensor) -> Tensor:
        signs = torch.randint(2, variances.shape, generator=generator) * 2 - 1
        return (variances.nan_to_num(0).sqrt() * signs.to(matrix.device)).half()

    return signed(rows), signed(_by_occupancy(columns) / spread**2)


def _by_occupancy(variances: Tensor) -> Tensor:
    """Multiply each variance by the share of its block that is not zero."""
    blocks = variances.view(-1, BLOCK)
    return (blocks * (blocks > 0).float().mean(1, keepdim=True)).flatten()


def _rotated(matrix: Tensor) -> Tensor:
    """Rotated on both sides, and transposed."""
    return trellis.hadamard(trellis.hadamard(matrix).t())


def _rotated_hessian(hessian: Tensor, scales: Tensor, damping: float) -> Tensor:
    """A Hessian for the scaled and rotated weights, normalised and damped."""
    padding = len(scales) - len(hessian)
    rotated = _rotated(pad(hessian, (0, padding, 0, padding)).mul_(scales).mul_(scales[:, None]))
    rotated /= rotated.diagonal().mean().clamp(min=1e-30)
    rotated.diagonal().add_(damping)
    return rotated


def _block_ldl(hessian: Tensor) -> Tensor:
    """L in L D L^T, whose diagonal tiles are identities. If the Hessian has no such factor, there is no feedback."""
    lower, failed = torch.linalg.cholesky_ex(hessian)
    if failed or not lower.isfinite().all():
        return torch.eye(len(hessian), device=hessian.device)
    strips = lower.unflatten(1, (-1, TILE)).transpose(0, 1)
    identity = torch.eye(TILE, device=hessian.device)
    factor: Tensor = strips @ torch.linalg.solve_triangular(diagonal_blocks(lower, TILE), identity, upper=False)
    return factor.transpose(0, 1).flatten(1)


def _encode(target: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The packed tiles of a matrix, and the matrix that they stand for."""
    states = viterbi.encode(trellis.to_tiles(target), bits)
    return trellis.pack(states, bits), trellis.from_tiles(trellis.code_book("mul1", target.device)[states])


def _by_rows_(target: Tensor, by_inputs: Tensor, bits: int) -> Tensor:
    """Code a row of tiles at a time, which makes up for the errors above it. Those replace `target`."""
    codes = []
    for first in range(0, len(target), TILE):
        row = slice(first, first + TILE)
        packed, values = _encode(target[row].addmm(by_inputs[row, :first], target[:first]), bits)
        target[row] -= values
        codes.append(packed)
    return torch.cat(codes)


def _by_diagonals(target: Tensor, by_inputs: Tensor, by_outputs: Tensor, bits: int) -> Tensor:
    """A tile makes up for the errors above it and to its right. So each diagonal is coded at once, from that corner."""
    down, across = (side // TILE for side in target.shape)
    codes = target.new_empty(down, across, TILE * bits, dtype=torch.int16)
    spread_errors = torch.zeros_like(target)  # E by_outputs
    for offset in range(across - 1, -down, -1):
        place = codes.diagonal(offset).t()
        rows, columns = (
            slice(TILE * first, TILE * (first + len(place))) for first in (max(-offset, 0), max(offset, 0))
        )
        exact = diagonal_blocks(target[rows, columns], TILE)
        above = spread_errors[: rows.stop, columns].unflatten(1, (-1, TILE)).transpose(0, 1)
        moved = exact.baddbmm(by_inputs[rows, : rows.stop].unflatten(0, (-1, TILE)), above)
        packed, values = _encode(moved.flatten(0, 1), bits)
        place.copy_(packed[:, 0])
        errors = exact - values.view_as(exact)
        spread_errors[rows].unflatten(0, (-1, TILE)).baddbmm_(errors, by_outputs[columns].unflatten(0, (-1, TILE)))
    return codes
