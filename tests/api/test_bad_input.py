"""Bad input ends with status 2 and a remedy, and changes nothing on disk."""

import json

import pytest
import torch

import lowbit
import tiny
from tiny import DOWN_PROJ


@pytest.fixture
def refused(cli, tmp_path, out):
    def check(model, *phrases, recipe="rtn4", output=out, options=()):
        if ":" in recipe:
            (tmp_path / "recipe.yaml").write_text(recipe)
            recipe = tmp_path / "recipe.yaml"
        before = tiny.contents(tmp_path), set(tmp_path.rglob("*"))
        result = cli("compress", model, "--recipe", recipe, "-o", output, "--json", *options)
        assert (result.status, result.json["ok"], result.json["error"]["kind"]) == (2, False, "input")
        for phrase in phrases:
            assert phrase in result.err and phrase in result.json["error"]["message"]
        assert (tiny.contents(tmp_path), set(tmp_path.rglob("*"))) == before

    return check


def test_every_missing_and_truncated_shard_is_named(refused, tmp_path):
    source = tiny.save(tmp_path / "source", shard_size="60KB")
    first, second, *_ = sorted(source.glob("*.safetensors"))
    first.unlink()
    second.write_bytes(second.read_bytes()[:-10])
    refused(source, f"{first.name} is missing", f"{second.name} is truncated", "Download or copy it again")
    (source / "model.safetensors.index.json").unlink()
    refused(source, f"{first.name} is missing")


@pytest.mark.parametrize("name", [f"{DOWN_PROJ}.weight", "model.embed_tokens.weight", "model.norm.weight"])
@pytest.mark.parametrize(("value", "word"), [(torch.nan, "NaN"), (-torch.inf, "Inf")])
def test_nan_or_inf(refused, source, tmp_path, name, value, word):
    tiny.edit_tensors(source, lambda tensors: tensors[name].view(-1)[-1].fill_(value))
    refused(source, f"{name} holds {word}", output=tmp_path / "new" / "out")


def test_tensors_that_disagree_with_the_config(refused, source):
    tiny.edit_tensors(source, lambda tensors: tensors.pop(f"{DOWN_PROJ}.weight"))
    tiny.edit_json(source / "config.json", lambda config: config.update(vocab_size=100))
    refused(source, f"lacks {DOWN_PROJ}.weight", "lm_head.weight is [96, 64], not [100, 64]")


@pytest.mark.parametrize(
    ("recipe", "phrases"),
    [
        ("quantize: {bitz: 4}", ["quantize.bitz", "Did you mean 'bits'"]),
        ("quantize: {}\nquantize: {}", ["'quantize' is repeated"]),
        ("quantize: {}\nignore: [down_proj]", ["matches no module", "Did you mean '*.down_proj'"]),
        ("overrides: [{match: '*.dwn_proj', quantize: {}}]", ["overrides[0].match", "'*.down_proj'"]),
        ("quantize: {}\noverrides: [{match: lm_head, quantize: {}}]", ["only modules that stay dense"]),
        ("quantize: {}\nignore: ['*']", ["compresses nothing", "Narrow 'ignore'"]),
        ("quantize: {group_size: 128}", ["128 does not divide the 64, 192 inputs", "group_size: 64, 32, 16, channel"]),
        ("quantize: {group_size: 4}", ["no multiple of 8"]),
        ("quantize: {}\nignore: ['*.k_proj']", ["model.layers.{0-1}.self_attn", "k_proj: dense", "together"]),
        ("quantize: {}\noverrides: [{match: '*.1.mlp.up_proj', quantize: {bits: 8}}]", ["up_proj: int8", "together"]),
        ("quantize: {}\nformat: int-quantized", ["cannot hold int4", "format: pack-quantized"]),
        ("quantize: {}\nformat: packquantized", ["Did you mean 'pack-quantized'"]),
        ("quantize: {group_size: 48}\nignore: [nothing, '*.v_proj']", ["'nothing'", "48 does not", "v_proj: dense"]),
    ],
)
def test_recipes_that_cannot_work(refused, llama, recipe, phrases):
    refused(llama, *phrases, recipe=recipe)


def test_a_compressed_source_whose_config_does_not_say_so(refused, llama, tmp_path):
    lowbit.compress(llama, "rtn4", tmp_path / "packed")
    tiny.edit_json(tmp_path / "packed" / "config.json", lambda config: config.pop("quantization_config"))
    refused(tmp_path / "packed", "already compressed", "weight_packed")


def test_integer_weights_are_never_read_as_numbers(refused, source):
    tiny.edit_tensors(source, lambda t: t.update({f"{DOWN_PROJ}.weight": t[f"{DOWN_PROJ}.weight"].to(torch.int8)}))
    refused(source, f"{DOWN_PROJ}.weight is int8")


def test_what_is_no_model(refused, source, tmp_path):
    refused(tmp_path / "absent", "does not exist")
    refused(source / "model.safetensors", "Give the folder")
    (source / "config.json").write_text("{,}")
    refused(source, "config.json is not valid JSON")
    (source / "config.json").unlink()
    refused(source, "has no config.json")


def test_an_existing_output(refused, llama, out):
    lowbit.compress(llama, "rtn8", out)
    refused(llama, "already exists", "--overwrite")
    (out / "notes.txt").write_text("mine")
    refused(llama, "would delete notes.txt", options=["--overwrite"])
    (out / "lowbit.json").unlink()
    refused(llama, "is no lowbit output", options=["--overwrite"])
    refused(llama, "is a file", output=out / "notes.txt" / "model")


@pytest.mark.parametrize("options", [[], ["--overwrite"]])
def test_an_output_that_is_or_holds_the_source(refused, source, tmp_path, options):
    (tmp_path / "link").symlink_to(source)
    refused(source, "is the source", output=source, options=options)
    refused(source, "is the source", output=tmp_path / "link", options=options)
    refused(source, "holds the source", output=tmp_path, options=options)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--max-shard-size", "big"], "like 2GB"),
        (["--no-verify", "--require-gpu"], "Leave out one"),
        (["--device", "tpu"], "--device"),
        (["--revision", "main"], "no revisions"),
        (["--frobnicate"], "lowbit compress --help"),
    ],
)
def test_bad_options(refused, llama, options, phrase):
    refused(llama, phrase, options=options)


@pytest.mark.parametrize(
    ("ignore", "phrase"),
    [
        (["re:(.*)*x"], "(.*)*x"),
        (["re:(.|.?){1,99}(.|.)*\\d\\d\\d"], "limit of 2 s"),
        (["re:((a{999}){999}){999}"], "limit of 100,000 times"),
        ([f"*.a{i}" for i in range(19_000)], "limit of 1,000"),
        ([f"a{i}" for i in range(19_000)], "'a0' under ignore matches no module"),
    ],
    ids=["nested", "backtracking", "repeats", "globs", "names"],
)
def test_patterns_that_would_take_for_ever(refused, llama, ignore, phrase):
    refused(llama, phrase, recipe=json.dumps({"quantize": {}, "ignore": ignore}))


@pytest.mark.parametrize(
    ("values", "phrase"),
    [
        (lambda: {"num_hidden_layers": 100_000_000}, "num_hidden_layers is 100000000, past the limit of 2,048"),
        (lambda: {"num_hidden_layers": "100000000"}, "limit of 2,048"),
        (lambda: {"vision_config": {"depths": [2, 10**8]}}, "limit of 2,048"),
        (lambda: {"num_local_experts": 10**8}, "limit of 65,536"),
        (lambda: {"num_labels": 10**9}, "limit of 100,000"),
        (lambda: {"notes": "a" * 30_000_000}, "limit of 16.0 MB"),
        (lambda: {f"k{i}": 0 for i in range(400_000)}, "limit of 300,000"),
        (lambda: {"notes": [[]] * 400_000}, "limit of 300,000"),
        (lambda: {f"k{i}_size": "1" for i in range(2000)}, "limit of 1,000"),
    ],
    ids=range(9),
)
def test_a_config_past_a_limit(refused, source, values, phrase):
    tiny.edit_json(source / "config.json", lambda config: config.update(values()))
    refused(source, phrase)


@pytest.mark.parametrize("ignore", [[r"re:(.|.?){1,99}(.|.)*\d\d\d"], [f"re:a{i}" for i in range(19_000)]], ids=len)
def test_a_configs_patterns_are_bounded_too(cli, llama, out, ignore):
    lowbit.compress(llama, "rtn4", out)
    tiny.edit_json(out / "config.json", lambda config: config["quantization_config"].update(ignore=ignore))
    result = cli("inspect", out)
    assert result.status == 2 and "than the limit" in result.err
