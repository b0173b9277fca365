"""Recipes that llm-compressor saved, and compressed-tensors' own presets."""

import json
from pathlib import Path

import pytest
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES

import lowbit
import tiny
from lowbit.recipe.llm_compressor import _PRESETS
from lowbit.recipe.load import load_recipe
from tiny import DOWN_PROJ, Q_PROJ

SAVED = Path(__file__).parents[1] / "sources/foreign/recipes"
STATED = ("type", "num_bits", "symmetric", "strategy", "group_size", "block_structure", "dynamic")


def staged(**settings):
    return {"quant_stage": {"quant_modifiers": {"QuantizationModifier": {"ignore": ["lm_head"]} | settings}}}


def preset(name):
    return preset_name_to_scheme(name, ["Linear"]).model_dump(mode="json")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 4, "num_hidden_layers": 1}
    return tiny.add_tokenizer(tiny.save(tmp_path_factory.mktemp("models") / "wide", **sizes))


@pytest.mark.parametrize("name", [name for name in _PRESETS if name in PRESET_SCHEMES])
def test_a_preset_writes_the_scheme_of_that_name(wide, text, out, name):
    recipe = staged(scheme=name, targets="Linear")
    assert load_recipe(recipe)[1].quantize == load_recipe(staged(config_groups={"g": preset(name)}))[1].quantize
    lowbit.compress(wide, recipe, out, calibration=text, verify=False)
    (group,) = json.loads((out / "config.json").read_text())["quantization_config"]["config_groups"].values()
    for side in ("weights", "input_activations"):
        found, expected = group.get(side) or {}, preset(name)[side] or {}
        assert [found.get(key) for key in STATED] == [expected.get(key) for key in STATED]


@pytest.mark.parametrize("name", sorted(PRESET_SCHEMES.keys() - _PRESETS.keys()))
def test_other_presets_are_refused_in_either_form(name):
    for recipe in (staged(scheme=name), staged(config_groups={"g": preset(name)})):
        with pytest.raises(lowbit.InputError):
            load_recipe(recipe)


@pytest.mark.parametrize(
    ("file", "quantize", "cache"),
    [
        ("gptq.yaml", {"method": "gptq", "bits": 4, "group_size": 128}, None),
        ("fp8.yaml", {"method": "rtn", "type": "fp8", "activations": "token"}, None),
        ("cache.yaml", {"type": "fp8", "group_size": "tensor", "activations": "tensor"}, "fp8"),
        ("../g_idx/recipe.yaml", {"method": "gptq", "group_size": 32, "symmetric": False}, None),
    ],
)
def test_saved_recipes(file, quantize, cache):
    recipe = load_recipe(SAVED / file)[1]
    assert quantize.items() <= recipe.quantize.model_dump().items() and recipe.kv_cache == cache


def test_groups_and_ignored_layers(llama, out, cli):
    report = cli("compress", llama, "--recipe", SAVED / "groups.yaml", "-o", out, "--json").json
    schemes = {layer["name"]: layer["scheme"] for layer in report["layers"]}
    assert (schemes[Q_PROJ], schemes[DOWN_PROJ]) == ("int4, group 32, asymmetric", "int8, per channel")
    assert len(schemes) == 11 and tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(tiny.load(llama))) < 0.2


def test_a_pattern_may_match_nothing_and_the_translation_is_kept(llama, tmp_path, out):
    assert "mlp.gate$" in lowbit.compress(llama, SAVED / "fp8.yaml", out).warnings[0]
    assert not lowbit.compress(llama, out / "recipe.yaml", tmp_path / "again").warnings
    assert tiny.contents(out) == tiny.contents(tmp_path / "again")


@pytest.mark.parametrize("targets", [["Linear"], ["Linear", "lm_head"]])
def test_the_head_is_compressed_only_by_name(wide, out, targets):
    report = lowbit.compress(wide, staged(scheme="W8A16", targets=targets, ignore=[]), out, dry_run=True)
    assert ("lm_head" in [layer.name for layer in report.layers]) == ("lm_head" in targets)
    assert any("head stays dense" in warning for warning in report.warnings) != ("lm_head" in targets)


@pytest.mark.parametrize(
    ("file", "nearest"), [("awq", "rtn4-hq"), ("smoothquant", "w8a8-int8"), ("sparsegpt", "sparse24")]
)
def test_other_modifiers_get_the_nearest_recipe(file, nearest):
    with pytest.raises(lowbit.InputError, match=f"nearest recipe is {nearest}"):
        load_recipe(SAVED / f"{file}.yaml")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (staged(scheme="W4A16", targets=["re:("]), "targets"),
        (staged(config_groups={"g": {"weights": {"num_bits": "four"}}}), "num_bits"),
        (staged(config_groups={"g": preset("W8A8") | {"output_activations": {}}}), "output_activations"),
        (staged(scheme="FP8", kv_cache_scheme={"type": "int"}), "kv_cache_scheme"),
        (
            staged(scheme="FP8") | {"next_stage": staged(scheme="W4A16", ignore=["x"])["quant_stage"]},
            "ignore different",
        ),
        (staged(), "neither 'scheme' nor"),
        (staged(scheme="FP8", config_groups={"g": preset("W4A16")}), "'scheme' is not what"),
        (staged(targets=["re:.*mlp"], config_groups={"g": preset("W4A16")}), "'targets' beside"),
        (staged(config_groups={"g": preset("W4A16") | {"format": "gguf"}}), "format is 'gguf'"),
        (staged(config_groups={"g": {"weights": {"strategy": "channel", "group_size": 32}}}), "'group_size'"),
        ({"empty_stage": None}, "compresses nothing"),
    ],
)
def test_what_cannot_be_followed(recipe, message):
    with pytest.raises(lowbit.InputError, match=message):
        load_recipe(recipe)


@pytest.mark.parametrize(
    ("recipe", "key"),
    [
        (staged(config_groups={"g": {"weights": {"bits": 4}}}), "bits"),
        (staged(config_groups={"g": {"weights": {"sym": False}}}), "sym"),
        (staged(config_groups={"g": preset("W4A16") | {"ignore": ["x"]}}), "ignore"),
        (staged(config_groups={"g": preset("W4A16") | {"input_activation": {}}}), "input_activation"),
        (staged(scheme="W4A16", block_size=32), "block_size"),
        (staged(scheme="W4A16", ignores=["x"]), "ignores"),
        (staged(scheme="W4A16", group_size=32), "group_size"),
        (staged(scheme="FP8", kv_cache_scheme={"type": "float", "bits": 4}), "bits"),
        (staged(scheme="W4A16") | {"format": "gguf"}, "format"),
        (staged(scheme="W4A16") | {"ignore": ["x"]}, "ignore"),
        (staged(scheme="W4A16") | {"next_stage": {"equalize": True}}, "equalize"),
        (staged(scheme="W4A16") | {"next_stage": {"GPTQModifier": {}}}, "GPTQModifier"),
        (staged(scheme="W4A16") | {"next_stage": {"a_modifiers": {"ignore": ["x"]}}}, "ignore"),
    ],
)
def test_an_unknown_or_misplaced_key_is_refused_by_name(recipe, key):
    with pytest.raises(lowbit.InputError, match=f"unknown key '{key}'"):
        load_recipe(recipe)


@pytest.mark.parametrize("name", [name for name in _PRESETS if name in PRESET_SCHEMES])
def test_a_numbered_stage_with_a_preset_beside_its_group_and_an_observer(name):
    stage = staged(scheme=name, config_groups={"g": preset(name)}, weight_observer="mse")["quant_stage"]
    expected = load_recipe(staged(scheme=name))[1].quantize.model_copy(update={"clip": True})
    assert load_recipe({"quant_stage_0": stage})[1].quantize == expected
