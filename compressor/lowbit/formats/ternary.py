"""What the ternary formats share."""

from torch import Tensor

from lowbit.errors import InputError
from lowbit.quant.scheme import Layer
from lowbit.quant.weights import Weights


def stored_scales(weights: Weights, layer: Layer) -> Tensor:
    scales = weights.factors.reciprocal() if layer.inverse_scales else weights.factors
    return scales.to(layer.scale_dtype).flatten()


def ternary_weights(codes: Tensor, stored: Tensor, layer: Layer) -> Weights:
    """Two bits have a fourth value, which no ternary weight may take."""
    if codes.min() < -1 or codes.max() > 1:
        row, column = (codes.abs() > 1).nonzero()[0].tolist()
        raise InputError(
            f"{layer.name} holds the code {int(codes[row, column])} at row {row}, column {column}, which is no "
            f"ternary value. It is damaged, or not in the {layer.format} format. Fetch or export it again."
        )
    scales = stored.float().reciprocal() if layer.inverse_scales else stored
    if not scales.isfinite().all():
        raise InputError(f"{layer.name} has a scale that makes its weights NaN or Inf. Fetch or export it again.")
    return Weights(codes, scales.view(layer.scale_shape))
