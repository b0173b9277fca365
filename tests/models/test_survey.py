"""Layers are chosen by what they are in the model."""

import json
import pickle

import pytest
import torch

import lowbit
import tiny
from lowbit.api.common import open_output
from lowbit.checkpoint.header import Spec
from lowbit.models.by_class import survey_skeleton
from lowbit.models.families import FAMILIES
from lowbit.models.language_model import reoriented
from lowbit.models.skeleton import Skeleton
from lowbit.models.survey import survey_llama_like


def dense_by_reason(report):
    return {group.reason.split(",")[0]: group.names for group in report.dense}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", [kind for kind, family in FAMILIES.items() if family.llama_like])
def test_the_shortcut_agrees_with_transformers(tmp_path, kind, tied):
    source = tiny.save(tmp_path, kind, tie_word_embeddings=tied)
    config = json.loads((source / "config.json").read_text())
    shapes = {name: tuple(tensor.shape) for name, tensor in tiny.tensors(source).items()}
    specs = {name: Spec(torch.bfloat16, shape) for name, shape in shapes.items()}
    assert survey_llama_like(config, shapes) == survey_skeleton(Skeleton(config), config, specs)
    assert survey_llama_like(config, shapes | {"extra.weight": (4, 4)}) is None


@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_transformers_computes_the_same_from_the_packed_and_the_decompressed_model(tmp_path, out, kind):
    source = tiny.save_family(tmp_path / "source", kind)
    auto = tiny.auto_class(kind)
    report = lowbit.compress(source, "rtn8", out)
    lowbit.decompress(out, tmp_path / "dense")
    found = tiny.logits(tiny.load(out, auto))
    assert torch.equal(found, tiny.logits(tiny.load(tmp_path / "dense", auto)))
    assert tiny.distance(found, tiny.logits(tiny.load(source, auto))) < 0.05

    dense = dense_by_reason(report)
    assert dense.keys() <= {"embedding", "head", "norms and biases", "expert router", "vision or audio tower"}
    assert len(dense.get("expert router", [])) == {"mixtral": 2, "qwen3_moe": 2, "deepseek_v3": 1}.get(kind, 0)
    assert ("vision or audio tower" in dense) == (kind == "llava")
    assert not any(word in layer.name for layer in report.layers for word in ("vision", "projector", "head", "pooler"))


def test_experts_may_have_a_scheme_of_their_own(tmp_path, out):
    source = tiny.save(tmp_path / "source", "mixtral", num_local_experts=2, num_hidden_layers=1)
    attention = {"match": "*.self_attn.*", "quantize": {"bits": 8, "symmetric": False}}
    lowbit.compress(source, {"quantize": {"bits": 4}, "overrides": [attention]}, out)
    lowbit.decompress(out, tmp_path / "dense")
    assert torch.equal(tiny.logits(tiny.load(out)), tiny.logits(tiny.load(tmp_path / "dense")))


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"quantize": {"symmetric": False}}, "cannot load experts"),
        ("w8a8-int8", "cannot load experts"),
        ({"quantize": {}, "ignore": ["*.experts.1.*"]}, "one scheme to all experts"),
    ],
)
def test_experts_that_transformers_would_load_wrongly_are_refused(tmp_path, out, recipe, message):
    with pytest.raises(lowbit.InputError, match=message):
        lowbit.compress(tiny.save(tmp_path / "source", "mixtral", num_local_experts=2), recipe, out)


def test_conv1d_is_refused_where_no_reader_takes_it(tmp_path, out):
    with pytest.raises(lowbit.InputError, match=r"stored transposed \(Conv1D\)"):
        lowbit.compress(tiny.save(tmp_path / "gpt", "openai-gpt"), "rtn4", out)
    for recipe in ("w8a8-int8", {"quantize": {}, "ignore": ["*.c_fc"]}):
        with pytest.raises(lowbit.InputError, match="only if all are packed"):
            lowbit.compress(tiny.save(tmp_path / "gpt2", "gpt2"), recipe, out)


def test_gpt2_is_packed_for_vllm_and_transformers_raises(tmp_path, out):
    source = tiny.save(tmp_path / "source", "gpt2", initializer_range=0.1)
    report = lowbit.compress(source, {"equalize": True, "quantize": {"bits": 8}}, out)
    assert [reader.name for reader in report.readers if reader.loads] == ["vLLM"] and len(report.layers) == 8
    with pytest.raises(ValueError, match="Conv1D"):
        tiny.load(out)
    lowbit.decompress(out, dense := tmp_path / "dense")
    assert tiny.distance(tiny.logits(tiny.load(dense)), tiny.logits(tiny.load(source))) < 0.03
    assert lowbit.verify(out, source=source).ok and lowbit.evaluate(out, source, windows=2).kl < 1e-3
    assert not any(b"reoriented" in (folder / "config.json").read_bytes() for folder in (out, dense))


def test_a_reoriented_model_can_be_sent_to_another_rank(tmp_path):
    source, name = tiny.save(tmp_path / "source", "gpt2"), "transformer.h.0.mlp.c_fc"
    sent = pickle.loads(pickle.dumps(reoriented(open_output(source)[0], as_linear=True)))
    assert torch.equal(sent.matrix(name, torch.device("cpu")), tiny.tensors(source)[f"{name}.weight"].t())


def test_an_unknown_architecture_goes_by_names_and_its_code_never_runs(source, tmp_path, out):
    custom = {"model_type": "novel", "architectures": ["Novel"], "auto_map": {"AutoConfig": "novel.Config"}}
    tiny.edit_json(source / "config.json", lambda config: config.update(custom))
    (source / "novel.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    report = lowbit.compress(source, "rtn4", out)
    assert len(report.layers) == 14 and "by their names and shapes" in report.warnings[0]
    assert (out / "novel.py").exists() and not (tmp_path / "ran").exists()
