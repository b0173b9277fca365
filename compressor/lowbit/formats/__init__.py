"""Storage formats. A format packs `Weights` into named tensors and back, and knows no method and no reader."""

from lowbit.formats.base import Format
from lowbit.formats.bitsandbytes import BitsAndBytes4, BitsAndBytes8
from lowbit.formats.eight_bit import FloatQuantized, IntQuantized
from lowbit.formats.gguf import GGUF
from lowbit.formats.gptq import AWQ, GPTQ, GPTQModel, GPTQv2
from lowbit.formats.microscaled import MXFP4, MXFP8, NVFP4, MXFP4Blocks
from lowbit.formats.pack_quantized import PackQuantized
from lowbit.formats.read_only import ByLibrary, FP8Blocks, ModelOptFP4
from lowbit.formats.reordered import Reordered
from lowbit.formats.sparse24 import Dense, Sparse24
from lowbit.formats.ternary import BitBLAS, BitNet

# `format: auto` takes the first that holds a layer's scheme.
WRITABLE: dict[str, Format] = {
    format.name: format
    for format in (
        *(Sparse24(), BitNet(), PackQuantized(), IntQuantized(), FloatQuantized(), NVFP4(), MXFP4(), MXFP8()),
        *(BitBLAS(), MXFP4Blocks(), GGUF(), Dense()),
    )
}
_READ_ONLY = (
    *(FP8Blocks(), ModelOptFP4(), AWQ(), GPTQ(), GPTQModel(), GPTQv2(), Reordered(), ByLibrary()),
    *(BitsAndBytes4(), BitsAndBytes8()),
)
FORMATS: dict[str, Format] = WRITABLE | {format.name: format for format in _READ_ONLY}
