"""Embedders and rerankers, in sentence-transformers itself."""

import functools

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import lowbit
import tiny
from lowbit.checkpoint.folder import open_checkpoint
from lowbit.readers import Contents, evidence
from lowbit.sources import open_model
from lowbit.targets import target_of
from tested_cases import RECIPES, each

NAME = "sentence-transformers"
TEXTS = ["w5 w6 w7", "w40 w9 w11 w12 w80", "w33"]
MODELS = {
    "BertModel": ("bert", {"auto": transformers.AutoModel}),
    "BertForSequenceClassification": (
        "bert",
        {"auto": transformers.AutoModelForSequenceClassification, "num_labels": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 32}),
}
RERANKER = "BertForSequenceClassification"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        kind, settings = MODELS[family]
        folder = tiny.save(
            tmp_path_factory.mktemp("model"), kind, dtype=torch.float32, initializer_range=0.1, **settings
        )
        tiny.edit_json(tiny.add_tokenizer(folder) / "tokenizer_config.json", lambda c: c.update(pad_token="<pad>"))
        if family == RERANKER:  # only its card shows the library
            (folder / "README.md").write_text(f"---\nlicense: mit\nlibrary_name: {NAME}\n---\nA reranker.\n")
            return folder
        SentenceTransformer(str(folder), device="cpu").save(str(whole := tmp_path_factory.mktemp("whole")))
        for name in ("config.json", "model.safetensors"):  # a decoder is published with its head
            (whole / name).write_bytes((folder / name).read_bytes())
        return whole

    return save


def results(folder, family):
    if family == RERANKER:
        pairs = [(first, second) for first in TEXTS for second in TEXTS]
        return CrossEncoder(str(folder), device="cpu").predict(pairs, convert_to_tensor=True)
    return SentenceTransformer(str(folder), device="cpu").encode(TEXTS, convert_to_tensor=True)


def verdict(folder, source):
    stored = open_model(open_checkpoint(folder))
    layers, tensors = list(stored.layers.values()), {name: x.spec for name, x in stored.checkpoint.tensors.items()}
    contents = Contents(stored.checkpoint.config, tensors, layers, stored.survey(), open_checkpoint(source).files)
    return next((reader for reader in target_of(layers[0].format).readers(contents) if reader.name == NAME), None)


def assert_works(source, recipe, out, family):
    report = lowbit.compress(source, recipe, out)
    lowbit.decompress(out, dense := out.with_name("dense"))
    assert tiny.distance(results(out, family), results(dense, family)) < 1e-4
    assert verdict(out, source).loads
    return report


@each(evidence.LOADS, NAME)
def test_what_is_called_tested(saved, out, family, scheme):
    (use,) = assert_works(saved(family), RECIPES[scheme], out, family).schemes
    assert evidence.scheme_name(use.format, use.scheme) == scheme and verdict(out, saved(family)).evidence == "tested"


@pytest.mark.parametrize("recipe", ["w8a8-int8", "w8a8-fp8", "nvfp4"])
def test_other_schemes(saved, out, recipe):
    assert_works(saved("BertModel"), recipe, out, "BertModel")
    assert verdict(out, saved("BertModel")).evidence == "untested"


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize(
    "more",
    [{"overrides": [{"match": "*.0.*", "quantize": {"bits": 8}}]}, {"embeddings": {"bits": 8}}],
    ids=["override", "embeddings"],
)
def test_layers_of_a_second_scheme_stay_dense_and_the_report_says_why(saved, out, family, more):
    report = assert_works(saved(family), {"quantize": {"bits": 4}} | more, out, family)
    assert [use.scheme[:4] for use in report.schemes] == ["int4"]
    assert any("takes one scheme" in warning for warning in report.warnings)


def test_an_output_that_unpacks_at_the_first_call_is_not_claimed(saved, out):
    lowbit.compress(saved("BertModel"), "rtn4", out)
    tiny.edit_json(out / "config.json", lambda config: config["quantization_config"].pop("dequantize"))
    with pytest.raises(AttributeError, match="weight"):
        results(out, "BertModel")
    assert not verdict(out, out).loads and not verdict(out, out).silently_wrong


def test_an_encoder_that_does_not_name_the_library_works_in_it_too(saved, tmp_path, out):
    source = tiny.save_family(tmp_path / "source", "bert")
    for path in saved(RERANKER).glob("tokenizer*"):
        (source / path.name).write_bytes(path.read_bytes())
    lowbit.compress(source, "rtn8", out)
    assert tiny.distance(results(out, RERANKER), results(source, RERANKER)) < 0.05
    assert verdict(out, source) is None


@pytest.mark.parametrize("family", MODELS)
def test_the_report_the_card_and_inspect_name_the_library(saved, out, family):
    report = lowbit.compress(saved(family), "rtn4", out)
    assert any(reader.name == NAME and reader.loads for reader in report.readers)
    assert f"library_name: {NAME}" in (out / "README.md").read_text() and lowbit.inspect(out).readers == report.readers


def test_a_budget_chooses_one_width(saved, text, out):
    recipe = {"quantize": {}, "budget": {"bits": 4.5}, "calibration": {"samples": 2, "length": 16}}
    (use,) = lowbit.compress(saved("qwen3"), recipe, out, calibration=text).schemes
    assert (use.scheme[:4], use.layers) == ("int4", 14)
