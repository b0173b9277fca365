"""A GGUF as a source, and one that another program has changed."""

import math
import shutil

import gguf
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import gguf_models
import llama_cpp
import lowbit
import tiny
from gguf_models import CLOSE
from lowbit.checkpoint.rewrite import LatentSplit, Rewrite, Split, Swap

AWKWARD = "I'M sure  it's 12345,\n\tnaïve 日本語</s> <think>x"


def edited(file, path, keys=None, tensors=None):
    """A copy by the `gguf` package's own reader and writer. A key or a tensor that is None is left out."""
    reader, keys, tensors = gguf.GGUFReader(file), keys or {}, tensors or {}
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in list(reader.fields.items())[4:]:
        if name not in keys:
            writer.add_key_value(name, field.contents(), field.types[0])
    for name, value in keys.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, stored in ({x.name: (x.data, x.tensor_type) for x in reader.tensors} | tensors).items():
        if stored:
            writer.add_tensor(name, stored[0], raw_dtype=stored[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def eight_bits(narrow, tmp_path_factory):
    lowbit.compress(narrow, "gguf-q8", folder := tmp_path_factory.mktemp("eight_bits") / "out")
    return llama_cpp.gguf_in(folder)


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("name", "type"),
    [
        ("llama, llama3 rope", "F16"),
        ("qwen3_next", "BF16"),
        ("qwen3_5_moe_text", "Q8_0"),
        ("deepseek_v3", "Q8_0"),
        ("gpt2", "F16"),
    ],
)
def test_a_file_of_llama_cpps_is_a_source(tmp_path, out, name, type):
    lowbit.compress(source := gguf_models.save(tmp_path / "source", name), "gguf-q8", tmp_path / "first")
    plain = gguf_models.as_theirs(tmp_path / "first", tmp_path / "plain.gguf")
    llama_cpp.run("quantize", "--allow-requantize", plain, theirs := tmp_path / "first/theirs.gguf", type, 1)
    lowbit.compress(theirs, "gguf-q8", out)
    assert llama_cpp.distance(llama_cpp.gguf_in(out), gguf_models.load(source)) < CLOSE
    assert lowbit.verify(out, source=theirs).ok


def test_a_lone_file_is_calibrated_and_gives_any_format(narrow, eight_bits, tmp_path, out, prose):
    extra = {"general.license": "mit", "general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    lone = edited(eight_bits, tmp_path / "lone.gguf", extra | {"lowbit.config": None})
    recipe = {"quantize": {"type": "q5_0", "method": "gptq"}, "calibration": {"samples": 4, "length": 32}}
    lowbit.compress(lone, recipe, out, calibration=prose)
    before, after = llama_cpp.keys(eight_bits.parent), llama_cpp.keys(out)
    assert all(after[key] == value for key, value in before.items() if key.startswith(("tokenizer.", "llama.")))
    assert {key: after[key] for key in extra} == pytest.approx(extra)

    lowbit.compress(lone, "rtn8", tmp_path / "packed")
    assert tiny.distance(*(tiny.logits(tiny.load(x)) for x in (tmp_path / "packed", narrow))) < 2 * CLOSE
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(x) for x in (tmp_path / "packed", narrow))
    assert ours.encode(AWKWARD) == theirs.encode(AWKWARD) and ours.chat_template == theirs.chat_template


def test_sentencepiece_comes_back_from_the_file(tmp_path, out):
    original = llama_cpp.add_sentencepiece(source := tiny.save(tmp_path / "source", **llama_cpp.SIZES))
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    lowbit.compress(source, "gguf-q8", out)
    lowbit.decompress(shutil.copy(llama_cpp.gguf_in(out), tmp_path), tmp_path / "dense")
    ours, texts = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "dense"),
        ["naïve 日本語", *llama_cpp.CORPUS[:99]],
    )
    assert [ours.encode(text.strip(), add_special_tokens=False) for text in texts] == [
        original.encode(x.strip()) for x in texts
    ]


def test_a_tokenizer_that_lowbit_cannot_read_must_lie_beside_the_file(narrow, eight_bits, tmp_path, out):
    (folder := tmp_path / "folder").mkdir()
    odd = edited(eight_bits, folder / "odd.gguf", {"tokenizer.ggml.pre": "viking"})
    assert "has none" in lowbit.decompress(odd, tmp_path / "dense").warnings[0]
    with pytest.raises(lowbit.InputError, match=r"'viking'.*in a folder with the original model's tokenizer files"):
        lowbit.compress(odd, "gguf-q4", out)
    assert lowbit.compress(llama_cpp.add_tokenizer(folder), "gguf-q4", out).ok


@pytest.mark.parametrize(
    ("keys", "field", "value"),
    [
        ({"llama.rope.freq_base": 10.0}, "rope_parameters", {"rope_type": "default", "rope_theta": 10}),
        (
            {"llama.rope.scaling.factor": 2.0},
            "rope_parameters",
            {"rope_type": "linear", "rope_theta": 1e4, "factor": 2},
        ),
        ({"llama.attention.layer_norm_rms_epsilon": 0.5}, "rms_norm_eps", 0.5),
        ({"llama.attention.causal": False}, "is_causal", False),
    ],
)
def test_the_keys_count_for_more_than_the_stored_config(eight_bits, tmp_path, out, keys, field, value):
    lowbit.decompress(edited(eight_bits, tmp_path / "edited.gguf", keys), out)
    assert getattr(transformers.AutoConfig.from_pretrained(out), field) == value


@pytest.mark.parametrize("config", [{}, {"lowbit.config": None}], ids=["ours", "theirs"])
@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({}, {"blk.1.ffn_up.weight": None}, "lacks blk.1.ffn_up.weight"),
        ({}, {"output_norm.weight": (torch.ones(32).numpy(), None)}, "lacks output_norm.weight in the shape"),
        ({"llama.block_count": 3}, {}, "lacks blk.2"),
        ({"llama.block_count": 1}, {}, "has blk.1.*cannot place"),
        ({"llama.attention.head_count": 5}, {}, "attn_q.weight as .* does not fit"),
        ({"llama.embedding_length": "wide"}, {}, "llama.embedding_length as 'wide'"),
    ],
)
def test_a_file_that_is_not_whole_is_refused(eight_bits, tmp_path, config, keys, tensors, message):
    with pytest.raises(lowbit.InputError, match=message):
        lowbit.inspect(edited(eight_bits, tmp_path / "edited.gguf", config | keys, tensors))


@pytest.mark.llama_cpp
def test_a_block_that_llama_cpp_pruned_is_gone(eight_bits, tmp_path, out):
    (pruned := tmp_path / "pruned/pruned.gguf").parent.mkdir()
    llama_cpp.run("quantize", "--allow-requantize", "--prune-layers", 1, eight_bits, pruned, "Q8_0", 1)
    lowbit.decompress(pruned, out)
    assert llama_cpp.distance(pruned, model := gguf_models.load(out)) < CLOSE and len(model.model.layers) == 1


def test_gate_and_up_may_share_a_stack(tmp_path, out):
    """As llama.cpp's converter writes Gemma 4."""
    lowbit.compress(gguf_models.save(tmp_path / "source", "granitemoe", num_hidden_layers=1), "gguf-q8", out)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(llama_cpp.gguf_in(out)).tensors}
    names = [f"blk.0.ffn_{side}_exps.weight" for side in ("gate", "up")]
    joined = torch.cat([torch.tensor(stored[name].data) for name in names], 1).numpy()
    changes = dict.fromkeys(names) | {"blk.0.ffn_gate_up_exps.weight": (joined, gguf.GGMLQuantizationType.Q8_0)}
    found, expected = tiny.decoded(edited(llama_cpp.gguf_in(out), tmp_path / "x.gguf", {}, changes)), tiny.decoded(out)
    assert found.keys() == expected.keys() and all(torch.equal(found[name], expected[name]) for name in found)


@given(st.lists(st.integers(1, 4), min_size=4, max_size=4), st.integers(0, 3), st.integers(2, 4))
def test_a_rewrite_moves_each_number_once_and_is_undone(sides, start, kinds):
    swap, sizes = Swap(tuple(sides), start), tuple(sides[:kinds])
    cases = [
        (Rewrite(swap=swap, shapes=((-1, 1, 3), (-1, 3))), (start + math.prod(sides), 1, 3)),
        (Rewrite(split=Split(sizes)), (3 * sum(sizes), 2)),
        (Rewrite(split=Split(sizes, axis=1)), (2, 3 * sum(sizes))),
        (Rewrite(split=LatentSplit(sizes[:2])), (3 * sum(sizes[:2]), 5)),
    ]
    for rewrite, shape in cases:
        tensor = torch.arange(math.prod(shape)).view(shape)
        stored = rewrite.apply(tensor, tensor.dtype)
        assert torch.equal(torch.cat([piece.flatten() for piece in stored]).sort().values, tensor.flatten())
        assert torch.equal(rewrite.undo(stored), tensor)
