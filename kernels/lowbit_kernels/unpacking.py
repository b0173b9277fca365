"""What the layers share whose weights are unpacked to the activations' own 16-bit type (`cuda/unpacking.cuh`)."""

from torch import Tensor
from torch.nn.functional import linear

from lowbit_kernels import tiling
from lowbit_kernels.activations import ActivationFormat, fake_quantize
from lowbit_kernels.codec import Codec, Operands
from lowbit_kernels.compiler import Kernel
from lowbit_kernels.launcher import architecture, launch, pointer
from lowbit_kernels.layout import STEP_COLUMNS, TILE_ROWS, Layout
from lowbit_kernels.ops import PackedLinear
from lowbit_kernels.product import product

# Where the tiled kernel cannot run, larger batches unpack the matrix once and call cuBLAS.
LARGEST_UNTILED_BATCH = 128
_EXPAND_WARPS = 4

# Lane 4g + t holds rows g and g + 8 (rh), and columns 8t to 8t + 7 of each 32-column chunk (c). Those
# are two operands (j) of two registers a row (kh), and the two halves of a register (p) lie 16 bits
# apart, so that one mask extracts both. In NIBBLES, each of a lane's two vectors (v) holds two chunks.
SIZES = {"rh": 2, "g": 8, "t": 4, "j": 2, "kh": 2, "p": 2}
NIBBLES = Layout("tile rh g", "step v c t j kh p", "tile step v g t j kh p c rh", v=2, c=2, **SIZES)


class UnpackingLinear(PackedLinear):
    """A layer that multiplies in 16 bits, after rounding its input to `activations` if there is such a format."""

    def __init__(
        self, like: Tensor, bias: Tensor | None, activations: ActivationFormat | None, input_scale: Tensor | None
    ) -> None:
        super().__init__(like, bias)
        if activations is not None:
            activations.check_scale(input_scale)
        elif input_scale is not None:
            raise ValueError("an input scale needs a format for the activations")
        self.activations = activations
        self.hold_floats(input_scale=None if input_scale is None else input_scale.reshape(1))

    def rounded(self, x: Tensor) -> Tensor:
        return x if self.activations is None else fake_quantize(x, self.activations, self.floats("input_scale"))


def expand_kernel(codec: Codec) -> Kernel:
    return Kernel(codec.source, f"expand<{codec.name},{_EXPAND_WARPS}>")


def unpacking_product(
    codec: Codec, x: Tensor, codes: Tensor, n: int, scales: Tensor, extra: Tensor | None, bias: Tensor | None
) -> Tensor:
    if len(x) <= LARGEST_UNTILED_BATCH or tiling.prefers_tiled(codec, len(x), architecture(x.device)):
        return product(codec, x, codes, n, scales=scales, extra=extra, bias=bias)
    tiles, steps = codes.shape[:2]
    dense = x.new_empty(tiles * TILE_ROWS, steps * STEP_COLUMNS)
    operands = Operands(*map(pointer, (codes, scales, extra, None, None, None, dense)), 0, n, dense.shape[1])
    launch(expand_kernel(codec), x.device, (tiles, -(-steps // _EXPAND_WARPS)), 32 * _EXPAND_WARPS, [operands])
    return linear(x, dense[:n, : x.shape[1]], bias)
