"""The GGUF that a release wrote, against an outside decoder."""

from pathlib import Path

import gguf
import torch

import lowbit
import tiny

RELEASED = Path(__file__).parents[1] / "released/0.2.0/gguf"


def test_it_decompresses_to_the_numbers_that_the_gguf_package_decodes(out):
    lowbit.decompress(RELEASED, out)
    found, config = tiny.tensors(out), tiny.load(out).config
    theirs = {tensor.name: tensor for tensor in gguf.GGUFReader(RELEASED / "model.gguf").tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, ours in found.items():
        stored = theirs.pop(names.get_name(name, try_suffixes=[".weight"]))
        expected = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp interleaves the halves of each head
            expected = expected.view(-1, config.head_dim // 2, 2, config.hidden_size).transpose(1, 2).flatten(0, 2)
        assert torch.equal(ours, expected.to(ours.dtype)), name
    assert not theirs
