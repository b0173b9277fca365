"""The containers that lowbit writes. Each declares its formats, names its tensors, and knows its readers' rules."""

from collections.abc import Sequence

from lowbit.formats import FORMATS
from lowbit.quant.scheme import Layer
from lowbit.targets.base import Target
from lowbit.targets.bitblas import BitBLAS
from lowbit.targets.bitnet import BitNet
from lowbit.targets.compressed_tensors import CompressedTensors
from lowbit.targets.gguf import GGUF
from lowbit.targets.mxfp4 import MXFP4

# BitBLAS comes before BitNet, since its checkpoints have the `quant_method` of both.
TARGETS: dict[str, Target] = {
    target.name: target for target in (CompressedTensors(), BitBLAS(), BitNet(), MXFP4(), GGUF())
}


def target_of(layers: Sequence[Layer]) -> Target:
    """The container of these layers' formats. A dense model counts as compressed-tensors with nothing declared."""
    return TARGETS[FORMATS[layers[0].format].target if layers else CompressedTensors.name]
