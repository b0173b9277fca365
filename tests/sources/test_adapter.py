"""Adapters that PEFT wrote, judged by PEFT's own model."""

import json
import pickle
import shutil
import warnings
from functools import partial
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lowbit
import tiny
from lowbit.checkpoint.data import CPU
from lowbit.checkpoint.folder import Origin
from lowbit.reporting.progress import Progress
from lowbit.runtime.language import load_tokenizer
from lowbit.runtime.loading import load_model
from lowbit.sources.adapter import open_source
from tiny import DOWN_PROJ, Q_PROJ

TIED = {"tie_word_embeddings": True}
SQUARE = tiny.FAMILIES["qwen3_moe"] | {"moe_intermediate_size": 32}
GPT_OSS = {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 16}
STACKS = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}


def train(base, folder, auto=transformers.AutoModelForCausalLM, tokens=None, seed=0, **settings):
    """PEFT's model, with every trainable tensor moved, and saved in `folder`."""
    torch.manual_seed(seed)
    model = auto.from_pretrained(base, device_map="cpu", use_kernels=False)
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
        ("llama", {}, {"trainable_token_indices": [5, 9]}),
        ("llama", {}, {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9, 7]}}),
        ("llama", TIED, {"tokens": 100, "trainable_token_indices": [5, 98]}),
        ("llama", TIED, {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9, 7]}}),
        ("llama", TIED, {"trainable_token_indices": {"lm_head": [9, 7]}}),
        ("llama", {}, {"target_parameters": ["o_proj.weight"], "alpha_pattern": {"o_proj.weight": 3}}),
        ("qwen3_moe", tiny.FAMILIES["qwen3_moe"], {"target_modules": "all-linear"}),
        ("qwen3_moe", SQUARE, {"target_modules": "all-linear", "use_rslora": True}),
        ("mixtral", tiny.FAMILIES["mixtral"], {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
        ("gpt_oss", GPT_OSS, STACKS),
        ("llama4_text", {"num_local_experts": 2, "head_dim": 16, "intermediate_size_mlp": 64}, STACKS),
        ("qwen2", {}, {"lora_bias": True, "target_modules": ["q_proj"]}),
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


@pytest.mark.parametrize(("kind", "task"), [("llama", "SEQ_CLS"), ("roberta", "SEQ_CLS"), ("qwen2", "TOKEN_CLS")])
def test_an_adapter_that_adds_a_classifier(tmp_path, out, kind, task):
    auto = {"SEQ_CLS": transformers.AutoModelForSequenceClassification}.get(
        task, transformers.AutoModelForTokenClassification
    )
    source = tiny.save(tmp_path / "base", kind, dtype=torch.float32)
    three = SimpleNamespace(from_pretrained=partial(auto.from_pretrained, num_labels=3))
    expected = train(source, tmp_path / "adapter", three, task_type=task, target_modules=["q_proj", "query"])
    lowbit.compress(tmp_path / "adapter", "rtn8", out)
    assert tiny.distance(tiny.logits(tiny.load(out, auto)), tiny.logits(expected)) < 0.02


def test_a_multimodal_base_whose_adapter_was_trained_on_the_text_alone(tmp_path):
    source = tiny.save_family(tmp_path / "base", "llava")
    text_alone = tiny.build()
    text_alone.model.load_state_dict(tiny.load(source, tiny.auto_class("llava")).model.language_model.state_dict())
    text_alone.save_pretrained(tmp_path / "text")
    expected = train(tmp_path / "text", tmp_path / "adapter").merge_and_unload().get_submodule(Q_PROJ).weight.data
    merged = open_source(Origin(source, adapter=Origin(tmp_path / "adapter")))
    assert tiny.distance(merged.matrix(f"language_model.{Q_PROJ}", CPU), expected) < 0.01


def test_an_adapter_of_stacked_experts_is_compressed(tmp_path, out):
    source = tiny.save(tmp_path / "base", "qwen3_moe", dtype=torch.float32, **SQUARE)
    expected = train(source, tmp_path / "adapter", target_modules="all-linear").merge_and_unload()
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["target_parameters"]
    lowbit.compress(tmp_path / "adapter", "rtn8", out)
    lowbit.decompress(out, tmp_path / "dense")
    found, before = tiny.load(tmp_path / "dense").state_dict(), tiny.load(source).state_dict()
    for name, tensor in expected.state_dict().items():
        assert tiny.distance(found[name], tensor) < 0.01
        assert "experts" not in name or tiny.distance(before[name], tensor) > 0.1


def test_stacks_as_the_first_releases_of_peft_took_them(tmp_path, monkeypatch):
    """Always as inputs x outputs, which a square stack does not show."""
    source = tiny.save(tmp_path / "base", "qwen3_moe", dtype=torch.float32, **SQUARE)
    update_layer = peft.tuners.lora.ParamWrapper.update_layer

    def without_the_swap(self, *arguments, **options):
        self._param_ndim = 2
        update_layer(self, *arguments, **options)

    monkeypatch.setattr(peft.tuners.lora.ParamWrapper, "update_layer", without_the_swap)
    expected = train(source, tmp_path / "adapter", **STACKS)
    assert tiny.distance(tiny.logits(lowbit.load(tmp_path / "adapter", device="cpu")), tiny.logits(expected)) < 1e-5


@pytest.fixture
def both(talker, trained, tmp_path):
    """A folder with the base's weights and the adapter's two files."""
    folder = shutil.copytree(talker, tmp_path / "both")
    for path in trained[0].glob("adapter_*"):
        shutil.copy(path, folder)
    return folder


def test_an_adapter_beside_the_weights_is_merged_by_every_command(both, talker, trained, text, tmp_path, out):
    expected = tiny.logits(transformers.AutoModelForCausalLM.from_pretrained(both))
    assert tiny.distance(tiny.logits(tiny.load(talker)), expected) > 0.3
    report = lowbit.compress(both, "rtn8", out)
    lowbit.decompress(both, tmp_path / "dense")
    for model in (tiny.load(out), tiny.load(tmp_path / "dense"), lowbit.load(both, device="cpu")):
        assert tiny.distance(tiny.logits(model), expected) < 0.05
    assert not list(out.glob("adapter*")) and not any("adapter" in name for name in report.left_out)
    assert json.loads((out / "lowbit.json").read_text())["adapter"]
    assert lowbit.verify(out, source=both).ok and lowbit.evaluate(out, both, text=text, windows=1).kl < 0.01
    assert lowbit.compare(both, outputs=[out], text=text, windows=1).contenders[0].kl < 0.01
    answers = (lowbit.generate(m, "w5", max_new_tokens=4, device="cpu").text for m in (both, tmp_path / "dense"))
    assert len(set(answers)) == 1 and "adapter lies beside" in lowbit.inspect(both).warnings[0]
    for i, same in enumerate((both, trained[0])):
        lowbit.compress(both, "rtn8", tmp_path / f"again{i}", adapter=same)
        assert tiny.contents(tmp_path / f"again{i}")["model.safetensors"] == tiny.contents(out)["model.safetensors"]


def test_a_second_adapter_is_refused_with_a_way_to_merge_both(both, talker, tmp_path, out):
    train(talker, tmp_path / "second", seed=1)
    with pytest.raises(lowbit.InputError, match=r"is a second one.*lowbit decompress"):
        lowbit.compress(both, "rtn8", out, adapter=tmp_path / "second")
    lowbit.decompress(both, tmp_path / "first")
    assert lowbit.compress(tmp_path / "first", "rtn8", out, adapter=tmp_path / "second").ok
    tiny.edit_json(tmp_path / "second/adapter_config.json", lambda c: c.update(base_model_name_or_path=str(both)))
    with pytest.raises(lowbit.InputError, match="is a second one"):
        lowbit.load(tmp_path / "second")


def test_half_an_adapter_beside_the_weights_is_refused(both, out):
    (both / "adapter_model.safetensors").unlink()
    with pytest.raises(lowbit.InputError, match=r"remove adapter_config.json"):
        lowbit.compress(both, "rtn8", out)


def test_decompress_overwrites_neither_the_adapter_nor_its_base(talker, tmp_path, out):
    lowbit.compress(talker, "rtn4", out)
    train(talker, tmp_path / "adapter")
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", lambda c: c.update(base_model_name_or_path=str(out)))
    for model, output in ((out, out), *((tmp_path / "adapter", x) for x in (out, tmp_path / "adapter", tmp_path))):
        with pytest.raises(lowbit.InputError, match="the source"):
            lowbit.decompress(model, output, overwrite=True)


@pytest.mark.parametrize("stored_in", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"])
def test_the_files_beside_an_adapter_count(talker, adapter, tmp_path, out, stored_in):
    base = shutil.copytree(talker, tmp_path / "base")
    if stored_in.endswith(".json"):
        (base / "chat_template.jinja").unlink()
        (base / "chat_template.json").write_text("{}")
        tiny.edit_json(base / stored_in, lambda settings: settings.update(chat_template="w9"))
    kept = {"LICENSE": "LICENSE-base", "notice.txt": "NOTICE-base.txt", "COPYING": "LICENSE-base-COPYING"}
    for name in kept:
        (base / name).write_text("the base's terms")
    brought = {
        "chat_template.jinja": "w5",
        "generation_config.json": '{"eos_token_id": [2, 7]}',
        "preprocessor_config.json": '{"size": 7}',
        **dict.fromkeys([*kept, "LICENCE.md"], "the adapter's terms"),
    }
    for name, content in brought.items():
        (adapter / name).write_text(content)
    lowbit.compress(base, "rtn8", out, adapter=adapter)
    assert {name: (out / name).read_text() for name in brought} == brought
    assert {(out / name).read_text() for name in kept.values()} == {"the base's terms"}
    assert not (out / "chat_template.json").exists()
    in_calibration = load_tokenizer(open_source(Origin(base, adapter=Origin(adapter))).checkpoint)
    assert in_calibration.chat_template == transformers.AutoTokenizer.from_pretrained(out).chat_template == "w5"


def test_an_equalized_base_takes_only_an_adapter_that_was_trained_on_it(talker, adapter, tmp_path, out):
    packed, dense, again = (tmp_path / name for name in ("packed", "dense", "again"))
    lowbit.compress(talker, "rtn4-hq", packed)
    lowbit.decompress(packed, dense)
    lowbit.compress(dense, "rtn8", again)
    for base in (packed, dense, again):
        with pytest.raises(lowbit.InputError, match="was equalized"):
            lowbit.compress(base, "rtn8", out, adapter=adapter)
    expected = train(dense, tmp_path / "own")
    lowbit.compress(tmp_path / "own", "rtn8", out)
    assert tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(expected)) < 0.05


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
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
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
        (f"{Q_PROJ}.lora_B.bias", torch.ones(64), "nothing can merge it"),
        ("model.embed_tokens.token_adapter.trainable_tokens_delta", torch.ones(2, 64), "trainable_token_indices"),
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
