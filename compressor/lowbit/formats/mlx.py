"""MLX's quantized layer: each row of `weight` is a little-endian stream of codes in uint32 words, beside `scales`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lowbit.checkpoint.header import FLOATS, Spec
from lowbit.formats import Format
from lowbit.formats.microscaled import from_exponents, pack_fp4, to_exponents, unpack_fp4
from lowbit.formats.pack_quantized import pack_rows, unpack_rows
from lowbit.quant.grid import AffineGrid, Block, Grid, MXFP4Grid, MXFP8Grid, NVFP4Grid
from lowbit.quant.pieces import reinterpret
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights

BITS, GROUPS = (2, 3, 4, 5, 6, 8), (32, 64, 128)  # of the affine type
_MICROSCALED: dict[tuple[int, int], type[Grid]] = {(4, 32): MXFP4Grid, (4, 16): NVFP4Grid, (8, 32): MXFP8Grid}


def grid_of(bits: int, group: int, scale_dtype: torch.dtype) -> Grid | None:
    """The grid of a stored layer, if MLX has one. Its `type` is the name of MLX's mode."""
    if scale_dtype in FLOATS and bits in (1, *BITS) and group in GROUPS:
        return AffineGrid(bits, Block(1, group), scale_dtype, zero_points=True)
    kind = _MICROSCALED.get((bits, group))
    return kind(bits, Block(1, group)) if kind and scale_dtype == torch.uint8 else None


class MLXWords(Format):
    """The affine type, whose offsets are `biases`, and MXFP4. NVFP4, with no global scale, and MXFP8 are only read."""

    name, row_by_row = "mlx", True

    def holds(self, scheme: Scheme) -> bool:
        return isinstance(scheme.weights, AffineGrid | MXFP4Grid) and scheme.is_weight_only

    def specs(self, layer: Layer) -> dict[str, Spec]:
        grid = layer.grid
        words = Spec(torch.uint32, (layer.rows, layer.columns * grid.bits // 32))
        if isinstance(grid, AffineGrid):
            return {"weight": words} | dict.fromkeys(("scales", "biases"), Spec(grid.scale_dtype, layer.scale_shape))
        return {"weight": words, "scales": Spec(torch.uint8, layer.scale_shape)}

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        grid, scales = layer.grid, weights.block_scales
        if not isinstance(grid, AffineGrid):
            return {"weight": reinterpret(pack_fp4(weights.codes), torch.uint32), "scales": to_exponents(scales)}
        assert weights.zeros is not None
        words = pack_rows(weights.codes - (1 << grid.bits - 1), grid.bits).view(torch.uint32)
        return {"weight": words, "scales": scales, "biases": grid.offsets(scales, weights.zeros)}

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        grid, stream, scales = layer.grid, reinterpret(tensors["weight"], torch.uint8), tensors["scales"]
        match grid:
            case AffineGrid(bits=bits):
                codes = unpack_rows(stream, bits, layer.columns).view(torch.uint8).add_(1 << bits - 1)
                if not scales.all():  # such a group is its offset alone, and has no zero point
                    codes.view(*scales.shape, -1)[scales == 0] = 0
                    scales = scales.where(scales != 0, 1)
                return Weights(codes, grid, scales, grid.zeros_of(scales, tensors["biases"]))
            case NVFP4Grid():
                return Weights(unpack_fp4(stream), grid, scales.view(torch.float8_e4m3fn).float())
            case MXFP8Grid():
                return Weights(stream.view(grid.code_dtype), grid, from_exponents(scales))
        return Weights(unpack_fp4(stream), grid, from_exponents(scales))
