"""Round to nearest.

Only elementwise IEEE operations, minima and maxima are used, so a CPU and a GPU give the same bits.
"""

import torch
from torch import Tensor

from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.sparsity import INTEGERS
from lowbit.quant.weights import Weights, copied_pieces, folded_

FP8_LARGEST = 448.0
CLIPS = (0.98, 0.96, 0.94, 0.92)  # shares of a group's range; clipping harder lowers the error, and harms the model


def round_to_nearest(matrix: Tensor, layer: Layer, clip: bool = False) -> Weights:
    scales, zeros = fit_grid(matrix, layer, clip)
    codes = torch.empty_like(matrix, dtype=layer.code_dtype)
    steps = scales.float().expand(len(matrix), -1)[..., None]
    offsets = None if zeros is None else zeros.float()[..., None]
    for rows, values in copied_pieces(matrix):
        groups = values.view(values.shape[0], scales.shape[1], -1)
        snap_(groups, steps[rows], None if offsets is None else offsets[rows], layer.scheme)
        codes[rows] = values
    return Weights(codes, scales, zeros)


def snap_(values: Tensor, scales: Tensor, zeros: Tensor | None, scheme: Scheme) -> Tensor:
    """Replace float32 values with their codes. FP8's own rounding happens in the cast that follows."""
    values /= scales
    if scheme.type == "fp8":
        return values.clamp_(-FP8_LARGEST, FP8_LARGEST)
    values.round_()
    if zeros is not None:
        values += zeros
    half = 1 << scheme.bits - 1
    return values.clamp_(-half, half - 1)


def fit_grid(matrix: Tensor, layer: Layer, clip: bool = False) -> tuple[Tensor, Tensor | None]:
    """Scales, in the model's dtype since loaders cast them to it, and zero points.

    With `clip`, each group of integers takes whichever slightly narrower range rounds it best.
    """
    low, high = _extremes(matrix, layer)
    scales, zeros = _grid(low, high, layer)
    if not clip or layer.scheme.type == "fp8" or layer.scheme.group == "tensor":
        return scales, zeros
    least = _squared_errors(matrix, scales, zeros, layer.scheme)
    for share in CLIPS:
        new_scales, new_zeros = _grid(low * share, high * share, layer)
        errors = _squared_errors(matrix, new_scales, new_zeros, layer.scheme)
        scales = torch.where(errors < least, new_scales, scales)
        if zeros is not None and new_zeros is not None:
            zeros = torch.where(errors < least, new_zeros, zeros)
        least = torch.minimum(errors, least)
    return scales, zeros


def _squared_errors(matrix: Tensor, scales: Tensor, zeros: Tensor | None, scheme: Scheme) -> Tensor:
    steps, half, sums = scales.float()[..., None], 1 << scheme.bits - 1, []
    for rows, values in copied_pieces(matrix):
        groups = values.view(len(values), scales.shape[1], -1).div_(steps[rows])
        if zeros is not None:
            groups += zeros[rows, :, None]
        groups -= groups.round().clamp_(-half, half - 1)
        sums.append(folded_(groups.square_()).sum(-1, dtype=torch.float64))
    return torch.cat(sums) * scales.double().square()


def _grid(low: Tensor, high: Tensor, layer: Layer) -> tuple[Tensor, Tensor | None]:
    scheme, half = layer.scheme, 1 << layer.scheme.bits - 1
    if scheme.type == "fp8":
        return _usable(torch.maximum(high, -low) * (1 / FP8_LARGEST), layer.scale_dtype), None
    if scheme.symmetric:
        # The weight of largest magnitude maps to -half, whatever its sign, so that no code goes unused.
        return _usable(torch.where(high > -low, high, low) * (-1 / half), layer.scale_dtype), None
    step = 1 / (2 * half - 1)
    scales = _usable(high * step - low * step, layer.scale_dtype)
    return scales, ((-low / scales.float()).round().clamp(max=2 * half - 1) - half).to(torch.int8)


def activation_scale(largest: Tensor, layer: Layer) -> Tensor:
    """The fixed scale for inputs up to `largest` in magnitude."""
    return _usable(largest.reshape(1) / (FP8_LARGEST if layer.scheme.type == "fp8" else 127), layer.scale_dtype)


def _extremes(matrix: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
    """The least and the greatest of zero and each group's weights.

    Positive floats order as their bits do, and integer maxima need no conversion to float32.
    """
    integers = INTEGERS[matrix.itemsize]
    largest = matrix.new_empty((2, len(matrix), layer.scale_shape[1]), dtype=integers)
    for rows, bits in copied_pieces(matrix.view(integers), integers):
        bits = bits.view(bits.shape[0], layer.scale_shape[1], -1)
        torch.amax(bits, 2, out=largest[0, rows])
        torch.amax(bits.bitwise_xor_(torch.iinfo(integers).min), 2, out=largest[1, rows])  # signs flipped
    high, minus_low = largest.clamp_(min=0).view(matrix.dtype).float()
    low = -minus_low
    if layer.scheme.group == "tensor":
        return low.amin(0, keepdim=True), high.amax(0, keepdim=True)
    return low, high


def _usable(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Round the scales. One that is or becomes zero gets the least magnitude that the dtype has."""
    limits = torch.finfo(dtype)
    least = limits.smallest_normal * (limits.eps if dtype == torch.float16 else 1)
    return torch.where(scales.abs() < least, least, scales).to(dtype)
