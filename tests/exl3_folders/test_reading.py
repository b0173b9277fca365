"""Any EXL3 checkpoint is read as its definition says."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import exl3_models
import lowbit
import tiny
from exl3_models import SIZES, decoded_model, with_random_codes
from lowbit.checkpoint.data import CPU
from lowbit.checkpoint.folder import open_checkpoint
from lowbit.sources import open_model

RAGGED = {"hidden_size": 192, "intermediate_size": 200, "tie_word_embeddings": True}
CASES = {
    "half rates": ("llama", {}, {"rates": {"q_proj": 1.5, "k_proj": 2.5, "up_proj": 3.5, "v_proj": 8, "o_proj": 1}}),
    "padded and tied": ("llama", RAGGED | {"attention_bias": True}, {"book": "mcg", "rates": {"down_proj": None}}),
    "signs": ("llama", {}, {"book": "3inst", "signs": True}),
    "apart": ("phi3", {}, {"apart": True, "rates": {"k_proj": 4}}),
    "experts": ("mixtral", {"num_local_experts": 4}, {"rates": {"w1": 2}}),
}


@pytest.fixture(scope="module", params=CASES)
def folders(request, tmp_path_factory):
    (family, sizes, form), root = CASES[request.param], tmp_path_factory.mktemp("exl3")
    source = tiny.save(root / "source", family, dtype=torch.float16, **SIZES | sizes)
    return with_random_codes(source, root / "coded", **form), source


def test_it_decompresses_and_loads(folders, out, device):
    folder, source = folders
    expected = tiny.logits(decoded_model(folder, source))
    lowbit.decompress(folder, out, device=device)
    dense, exact = tiny.tensors(out), exl3_models.decoded_tensors(folder, source)
    assert dense.keys() == exact.keys() and all(tiny.distance(dense[name], exact[name]) < 5e-4 for name in exact)
    tiny.load(out)
    if "lm_head.su" not in tiny.tensors(folder):  # weights of 1 overflow float16
        with torch.no_grad():
            found = lowbit.load(folder, device=device)(input_ids=tiny.IDS.to(device)).logits
        assert tiny.distance(found.cpu(), expected) < 0.01


def test_it_verifies_on_the_kernels(folders, device):
    report = lowbit.verify(folders[0], backend="cuda" if device == "cuda" else "reference")
    assert report.ok and report.kernels.layers == len(lowbit.inspect(folders[0]).layers)


def test_it_is_scored_against_its_source(folders, text):
    assert lowbit.evaluate(folders[0], tiny.add_tokenizer(folders[1]), text=text, windows=1).kl > 0.1


def test_what_exllamav3_wrote_gives_the_logits_that_it_does(out, device):
    """A tiny random Llama from the converter of exllamav3 1.7.4, at 2.5, 3 and 6 bits. It ran in float16."""
    folder = Path(__file__).with_name("by_exllamav3")
    expected = load_file(folder / "logits.safetensors")["logits"]
    lowbit.decompress(folder / "model", out, device=device)
    assert tiny.distance(tiny.logits(tiny.load(out, dtype=torch.float32))[:1], expected) < 0.01
    with torch.no_grad():
        found = lowbit.load(folder / "model", device=device)(input_ids=tiny.IDS[:1].to(device)).logits
    assert tiny.distance(found.cpu(), expected) < 0.02  # in bfloat16


@pytest.fixture
def coded(tmp_path):
    return with_random_codes(tiny.save(tmp_path / "source", **SIZES), tmp_path / "coded", rates={"q_proj": 2.5})


def test_the_report_gives_rates_and_readers(coded):
    report = lowbit.inspect(coded)
    assert {use.scheme for use in report.schemes} == {"trellis3, per channel", "trellis2.5, per channel"}
    assert [reader.name for reader in report.readers if reader.loads] == ["exllamav3", "vLLM with lowbit"]


@pytest.mark.parametrize(
    ("suffix", "change", "words"),
    [
        ("trellis", None, "q_proj.trellis is missing"),
        ("trellis", lambda x: x[..., :20], "no EXL3 layer"),
        ("trellis", lambda x: x.flatten(), "no EXL3 layer"),
        ("trellis", lambda x: x.repeat(2, 1, 1), "config.json implies 128 x 128"),
        ("trellis", lambda x: x.int(), "q_proj.trellis is int32"),
        ("svh", None, "q_proj.svh is missing"),
        ("suh", lambda x: x[:64], "q_proj.suh is float16"),
    ],
)
def test_a_damaged_layer_is_named(coded, suffix, change, words):
    def damage(tensors):
        tensor = tensors.pop(name := f"{tiny.Q_PROJ}.{suffix}")
        tensors.update({name: change(tensor)} if change else {})

    tiny.edit_tensors(coded, damage)
    with pytest.raises(lowbit.InputError, match=words):
        lowbit.inspect(coded)


def test_experts_that_exllamav3_shrinks_are_restored(tmp_path):
    source = tiny.save(tmp_path / "source", "qwen3_moe", **SIZES, num_experts=2, **tiny.EXPERTS)
    folder, name = with_random_codes(source, tmp_path / "coded"), "model.layers.0.mlp.experts.1.up_proj"
    tiny.edit_json(folder / "config.json", lambda config: config.update(model_type="laguna", num_experts="unknown"))
    found = open_model(open_checkpoint(folder)).matrix(name, CPU)
    assert tiny.distance(found, 128 * exl3_models.matrix_of(tiny.tensors(folder), name)) < 1e-6
