"""Adapters that PEFT wrote, judged by PEFT's own model."""

import json
import pickle
import shutil
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lowbit
import tiny
from lowbit.checkpoint.data import CPU
from lowbit.checkpoint.locate import Origin
from lowbit.reporting.progress import Progress
from lowbit.runtime.loading import load_model
from lowbit.sources.adapter import open_source
from tiny import DOWN_PROJ, Q_PROJ

TIED = {"tie_word_embeddings": True}


def train(base, folder, auto=transformers.AutoModelForCausalLM, tokens=None, seed=0, **settings):
    """PEFT's model, with every trainable tensor moved, and saved in `folder`."""
    torch.manual_seed(seed)
    model = auto.from_pretrained(base)
    with warnings.catch_warnings(action="ignore"):
        if tokens:
            model.resize_token_embeddings(tokens, mean_resizing=False)
        usual = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "down_proj"]}
        model = peft.get_peft_model(model, peft.LoraConfig(**usual | settings)).eval()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += torch.randn_like(parameter) * 0.05
        model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def trained(talker, tmp_path_factory):
    """An adapter of `talker`, and PEFT's merge of the two."""
    folder = tmp_path_factory.mktemp("trained")
    model = train(talker, folder / "adapter", modules_to_save=["lm_head", "post_attention_layernorm"])
    model.merge_and_unload().save_pretrained(folder / "merged")
    return folder / "adapter", tiny.add_tokenizer(folder / "merged")


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "adapter")


@pytest.mark.parametrize(
    ("kind", "base", "settings"),
    [
        ("llama", {}, {"use_rslora": True, "rank_pattern": {"down_proj": 2}, "alpha_pattern": {r"1\..*_proj": 3}}),
        ("llama", {}, {"use_dora": True, "target_modules": ["embed_tokens", "k_proj", "up_proj"]}),
        ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["o_proj", "norm"]}),
        ("llama", {}, {"tokens": 100, "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", TIED, {"tokens": 100}),
        ("llama", TIED, {"target_modules": ["embed_tokens"]}),
        ("llama", TIED, {"target_modules": ["lm_head"]}),
        ("llama", TIED, {"modules_to_save": ["lm_head"]}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", {}, {"bias": "all"}),
        ("gemma2", tiny.WINDOWED, {"target_modules": ["embed_tokens", "v_proj"]}),
        ("gpt2", {}, {"target_modules": ["c_attn", "c_proj", "lm_head"], "fan_in_fan_out": True}),
        ("llava", tiny.FAMILIES["llava"], {"modules_to_save": ["lm_head", "input_layernorm"]}),
    ],
    ids=str,
)
def test_the_merged_model_computes_what_pefts_does(tmp_path, kind, base, settings):
    source = tiny.save(tmp_path / "base", kind, dtype=torch.float32, **base)
    expected = train(source, tmp_path / "adapter", base.get("auto", transformers.AutoModelForCausalLM), **settings)
    merged = open_source(Origin(source, adapter=Origin(tmp_path / "adapter")))
    found = load_model(pickle.loads(pickle.dumps(merged)), CPU, Progress())
    assert tiny.distance(tiny.logits(found), tiny.logits(expected)) < 1e-5


@pytest.mark.parametrize(("settings", "tied"), [({"tokens": 100}, True), ({"modules_to_save": ["lm_head"]}, False)])
def test_a_tie_is_kept_unless_training_broke_it(tmp_path, out, settings, tied):
    source = tiny.save(tmp_path / "base", **TIED)
    expected = train(source, tmp_path / "adapter", **settings)
    lowbit.compress(tmp_path / "adapter", "rtn8", out)
    assert ("lm_head.weight" not in tiny.tensors(out)) == tied
    assert tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(expected)) < 0.03


@pytest.mark.parametrize(
    "recipe",
    ["rtn4-hq", "sparse24-magnitude", {"quantize": {"method": "gptq"}, "calibration": {"samples": 4, "length": 16}}],
    ids=str,
)
def test_merging_on_the_way_gives_the_bytes_of_merging_first(talker, text, tmp_path, out, recipe):
    adapter, merged = tmp_path / "adapter", tmp_path / "merged"
    train(talker, adapter)
    exact = peft.PeftModel.from_pretrained(tiny.load(talker, dtype=torch.float64), adapter).merge_and_unload()
    exact.bfloat16().save_pretrained(merged)
    lowbit.compress(tiny.add_tokenizer(merged), recipe, tmp_path / "expected", calibration=text)
    lowbit.compress(talker, recipe, out, adapter=adapter, calibration=text)
    assert tiny.contents(out)["model.safetensors"] == tiny.contents(tmp_path / "expected")["model.safetensors"]
    assert lowbit.verify(out, source=talker, adapter=adapter).ok


def test_a_head_that_is_tied_to_a_resized_embedding_can_be_compressed(tmp_path, out):
    expected = train(tiny.save(tmp_path / "base", **TIED), tmp_path / "adapter", tokens=128)
    report = lowbit.compress(tmp_path / "adapter", {"quantize": {"bits": 8}, "head": {"bits": 8}}, out)
    assert "lm_head" in [layer.name for layer in report.layers]
    assert tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(expected)) < 0.03


def test_an_adapter_on_a_quantized_base(talker, tmp_path, out):
    lowbit.compress(talker, "rtn4", tmp_path / "packed")
    lowbit.decompress(tmp_path / "packed", tmp_path / "dense")
    expected = train(tmp_path / "dense", tmp_path / "adapter")
    report = lowbit.compress(tmp_path / "packed", "rtn8", out, adapter=tmp_path / "adapter")
    assert [warning.split()[0] for warning in report.warnings] == ["Repacked", "Rounded"]
    assert tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(expected)) < 0.05


def test_the_commands_take_an_adapter(talker, trained, text, out, cli):
    adapter, merged = trained
    assert cli("compress", talker, "--adapter", adapter, "-r", "rtn8", "-o", out, "--max-kl", 0.01).status == 0
    assert tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(tiny.load(merged))) < 0.05
    assert cli("verify", out, "--source", adapter).status == 0
    without = cli("verify", out, "--source", talker, "--json")
    assert without.status == 1 and "add --adapter" in without.json["warnings"][0]
    scoring = ("eval", out, "--source", talker, "--text", text, "--windows", 1, "--max-kl", 0.01)
    assert (cli(*scoring, "--adapter", adapter, "--save").status, cli(*scoring).status) == (0, 1)
    checksum = json.loads((out / "lowbit.json").read_text())["adapter"]["sha256"]
    assert checksum in (out / "README.md").read_text()
    assert not any(str(adapter.parent).encode() in content for content in tiny.contents(out).values())


def test_an_adapter_as_trainers_save_it(talker, trained, adapter, tmp_path, out):
    """Pickled, beside the base's config and a tokenizer of its own."""
    torch.save(load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    shutil.copy(talker / "config.json", adapter)
    (tiny.add_tokenizer(adapter) / "chat_template.jinja").write_text("w5")
    lowbit.compress(adapter, "rtn4", out, max_kl=10)
    lowbit.compress(trained[0], "rtn4", tmp_path / "expected")
    assert tiny.contents(out)["model.safetensors"] == tiny.contents(tmp_path / "expected")["model.safetensors"]
    assert (out / "chat_template.jinja").read_text() == "w5" and not list(out.glob("adapter*"))


def test_experts_that_were_adapted_one_by_one(tmp_path):
    source = tmp_path / "base"
    tiny.build("qwen3_moe", **tiny.FAMILIES["qwen3_moe"]).save_pretrained(source, save_original_format=False)
    train(source, tmp_path / "adapter", target_modules=["q_proj"])
    name, a, b = "model.layers.0.mlp.experts.1.up_proj", torch.randn(4, 64), torch.randn(64, 4)
    factors = {f"base_model.model.{name}.lora_{side}.weight": t for side, t in (("A", a), ("B", b))}
    save_file(factors, tmp_path / "adapter/adapter_model.safetensors")
    found = open_source(Origin(source, adapter=Origin(tmp_path / "adapter"))).matrix(name, CPU)
    assert (
        tiny.distance(found, tiny.load(source).model.layers[0].mlp.experts.gate_up_proj[1, 64:].data + 3 * b @ a) < 0.01
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"use_something_new": True}, "use_something_new"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"lora_alpha": "many"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
        ({"base_model_name_or_path": "/no/such/folder"}, "with --adapter"),
        ({"base_model_name_or_path": None}, "names no base"),
    ],
)
def test_settings_that_cannot_be_merged(adapter, out, change, message):
    tiny.edit_json(adapter / "adapter_config.json", lambda config: config.update(change))
    with pytest.raises(lowbit.InputError, match=message):
        lowbit.compress(adapter, "rtn4", out)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("score.weight", torch.ones(2, 64), "no place for"),
        (f"{Q_PROJ}.lora_A.weight", torch.ones(4, 32), "trained on"),
        (f"{DOWN_PROJ}.lora_B.weight", torch.full((64, 4), torch.nan), "adapter is damaged"),
        ("model.norm.weight", torch.ones(32), "trained on"),
    ],
)
def test_tensors_that_do_not_fit(adapter, out, name, tensor, message):
    path = adapter / "adapter_model.safetensors"
    save_file({n: t.clone() for n, t in load_file(path).items()} | {f"base_model.model.{name}": tensor}, path)
    with pytest.raises(lowbit.InputError, match=message):
        lowbit.compress(adapter, "rtn4", out)
    assert not out.exists()


@pytest.mark.parametrize("changed", [False, True])
def test_only_the_same_adapter_resumes(talker, adapter, out, changed):
    class Interrupting(Progress):
        def start(self, stage, *more):
            if stage == "Verifying":
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lowbit.compress(talker, "rtn4", out, adapter=adapter, progress=Interrupting())
    if changed:
        tiny.edit_json(adapter / "adapter_config.json", lambda config: config.update(lora_alpha=1))
    assert (lowbit.compress(talker, "rtn4", out, adapter=adapter).resumed is None) == changed
