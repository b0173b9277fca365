"""What real repositories contain."""

import json
import os
import shutil

import gguf
import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

import lowbit
import tiny
from tiny import DOWN_PROJ, Q_PROJ


def same_weights_as(expected_source, source, tmp_path):
    for name, folder in (("expected", expected_source), ("found", source)):
        lowbit.compress(folder, "rtn4", tmp_path / name)
    return (
        tiny.contents(tmp_path / "found")["model.safetensors"]
        == tiny.contents(tmp_path / "expected")["model.safetensors"]
    )


@pytest.mark.parametrize("kind", ["zip", "legacy", "sharded", "views"])
def test_pickled_weights(llama, source, tmp_path, kind):
    tensors = tiny.tensors(source)
    (source / "model.safetensors").unlink()
    if kind == "views":
        tensors[f"{DOWN_PROJ}.weight"] = tensors[f"{DOWN_PROJ}.weight"].t().contiguous().t()
        tensors[f"{Q_PROJ}.weight"] = tensors[f"{Q_PROJ}.weight"].repeat(2, 1)[64:]
    homes = {
        name: f"pytorch_model-{i % 2}.bin" if kind == "sharded" else "pytorch_model.bin"
        for i, name in enumerate(tensors)
    }
    for shard in set(homes.values()):
        part = {name: tensors[name] for name in homes if homes[name] == shard}
        torch.save(part, source / shard, _use_new_zipfile_serialization=kind != "legacy")
    if kind == "sharded":
        (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert same_weights_as(llama, source, tmp_path) and not list((tmp_path / "found").glob("pytorch*"))


def test_a_config_that_names_its_weight_file(source, out):
    shutil.copy(source / "model.safetensors", source / "mine.safetensors")
    tiny.edit_tensors(source, lambda tensors: tensors[f"{DOWN_PROJ}.weight"].mul_(-9))
    tiny.edit_json(source / "config.json", lambda config: config.update(transformers_weights="mine.safetensors"))
    lowbit.compress(source, "rtn8", out)
    assert tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(tiny.load(source))) < 0.02


def test_a_pickle_with_code_is_refused_and_not_run(source, tmp_path, out):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (source / "model.safetensors").unlink()
    torch.save({"weight": Code()}, source / "pytorch_model.bin")
    with pytest.raises(lowbit.InputError, match="never runs a pickle's code"):
        lowbit.compress(source, "rtn4", out)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("block", [None, "channel", (48, 128)], ids=str)
def test_fp8_sources_have_their_scales_applied(source, tmp_path, out, block):
    original = tiny.tensors(source)

    def to_fp8(tensors):
        for name in [name for name in tensors if "_proj" in name]:
            n, k = tensors[name].shape
            height, width = {None: (n, k), "channel": (1, k)}.get(block, block)
            scales = 2e-4 * (1 + 5 * torch.rand(-(-n // height), -(-k // width)))
            each = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:n, :k]
            tensors[name] = (tensors[name] / each).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv" if isinstance(block, tuple) else f"{name}_scale"] = (
                scales.squeeze() if block is None else scales
            )
        tensors[f"{Q_PROJ}.input_scale"] = torch.tensor(1.0)

    tiny.edit_tensors(source, to_fp8)
    declared = {"quant_method": "fp8", "weight_block_size": block if isinstance(block, tuple) else None}
    tiny.edit_json(source / "config.json", lambda config: config.update(quantization_config=declared))
    lowbit.compress(source, {"quantize": {"bits": 8}, "ignore": ["*.1.mlp.*"]}, out)
    model = tiny.load(out)
    tiny.logits(model)
    for name in (Q_PROJ, DOWN_PROJ):  # one compressed, and one widened
        assert tiny.distance(model.get_submodule(name).weight, original[f"{name}.weight"]) < 0.04
    assert lowbit.verify(out, source=source).ok and lowbit.verify(source, backend="reference").ok


@pytest.mark.parametrize(
    "preset",
    [
        "W4A16",
        "W4A16_ASYM",
        "W8A8",
        "W4A8",
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "NVFP4A16",
        "NVFP4",
        "MXFP4",
        "MXFP8",
        "W4AFP8",
    ],
)
def test_checkpoints_that_compressed_tensors_wrote(tmp_path, out, preset, device):
    model, source = tiny.build(hidden_size=128, intermediate_size=256, num_key_value_heads=4), tmp_path / "source"
    groups = {"group_0": preset_name_to_scheme(preset, ["Linear"])}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, parameter in model.named_parameters():
        if name.endswith("zero_point"):
            parameter.data = torch.full(parameter.shape, 2.0 * ("ASYM" in preset)).to(parameter.dtype)
        elif name.endswith("scale"):
            parameter.data = (0.01 + 0.01 * torch.rand(parameter.shape)).to(parameter.dtype) ** ("global" not in name)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(source)
    compressor.update_config(source)

    report = lowbit.verify(source, backend="cuda" if device == "cuda" else "reference")
    assert report.ok and report.kernels.layers == (0 if preset == "W4AFP8" else 14)  # which is naive-quantized
    lowbit.decompress(source, out)
    again = lowbit.compress(source, "rtn8", tmp_path / "again")
    assert max(layer.error for layer in again.layers) < 0.02
    compressor.decompress_model(model)
    assert torch.equal(tiny.load(out).get_submodule(DOWN_PROJ).weight, model.get_submodule(DOWN_PROJ).weight)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "deepseek_v3"])
def test_stacked_experts_give_the_bytes_of_separate_ones(tmp_path, kind):
    tiny.build(kind, **tiny.FAMILIES[kind]).save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert any(tensor.ndim == 3 for tensor in tiny.tensors(tmp_path / "stacked").values())
    assert same_weights_as(tiny.save_family(tmp_path / "separate", kind), tmp_path / "stacked", tmp_path)


def test_experts_that_no_loader_takes_compressed_are_reported(tmp_path, out):
    source = tiny.save(tmp_path / "source", "gpt_oss", num_local_experts=2, num_experts_per_tok=1, head_dim=16)
    assert "no reader takes these experts packed" in lowbit.compress(source, "rtn8", out).warnings[0]
    assert tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(tiny.load(source))) < 0.05


@pytest.mark.parametrize("same", [True, False])
def test_a_tied_head_that_is_stored_anyway(tmp_path, out, same):
    source = tiny.save(tmp_path / "source", tie_word_embeddings=True)
    tiny.edit_tensors(
        source, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] * (1 if same else 2)})
    )
    lowbit.compress(source, "rtn8", out)
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] == same
    assert ("lm_head.weight" in tiny.tensors(out)) != same
    assert tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(tiny.load(source))) < 0.02
    assert lowbit.verify(out, source=source).ok


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        ("qwen3", "rtn8"),
        ("qwen3", {"quantize": {"bits": 8}, "equalize": True, "ignore": ["layers.1.mlp.*"]}),
        ("qwen3", {"quantize": {"bits": 8, "method": "gptq"}, "calibration": {"samples": 4, "length": 16}}),
        ("qwen3_moe", "rtn8"),
    ],
    ids=["rtn8", "equalized", "gptq", "experts"],
)
def test_an_embedder_with_no_prefix_and_no_head(tmp_path, text, out, kind, recipe, tied):
    """As Qwen3-Embedding is stored: what AutoModel saves, under a config that names the class with a head."""
    whole = tiny.build(kind, tie_word_embeddings=tied, **tiny.FAMILIES[kind])
    whole.model.save_pretrained(source := tmp_path / "source")
    tiny.edit_json(tiny.add_tokenizer(source) / "config.json", lambda c: c.update(architectures=[type(whole).__name__]))
    report = lowbit.compress(source, recipe, out, calibration=text)
    assert report.readers[0].loads and {name.split(".")[0] for name in tiny.tensors(out)} == {
        "embed_tokens",
        "layers",
        "norm",
    }
    assert tiny.distance(tiny.logits(tiny.load(out, transformers.AutoModel)), tiny.logits(whole.model)) < 0.02
    assert lowbit.verify(out, source=source).ok


def test_a_gguf_that_is_not_quantized_is_converted(tmp_path, out):
    source = tiny.save(tmp_path / "source", "qwen2", dtype=torch.float16)
    writer, names = (
        gguf.GGUFWriter(path := tmp_path / "f16.gguf", "qwen2"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2),
    )
    sizes = {"block_count": 2, "context_length": 128, "embedding_length": 64, "feed_forward_length": 192}
    for key, value in (sizes | {"attention.head_count": 4, "attention.head_count_kv": 2}).items():
        writer.add_uint32(f"qwen2.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    for name, tensor in tiny.tensors(source).items():
        writer.add_tensor(
            names.get_name(name, (".weight", ".bias")), (tensor if tensor.ndim > 1 else tensor.float()).numpy()
        )
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    with pytest.raises(lowbit.InputError, match="tokenizer files"):
        lowbit.compress(path, "rtn8", out)
    lowbit.decompress(path, tmp_path / "dense")
    assert torch.equal(tiny.logits(tiny.load(tmp_path / "dense")), tiny.logits(tiny.load(source)))
    lowbit.compress(tmp_path / "dense", "rtn8", out)
    assert tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(tiny.load(source))) < 0.02


def test_a_model_that_listens_is_not_traced_and_says_why(tmp_path, out):
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("ffn_dim", 64))}
    heads = {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "max_source_positions": 8}
    source = tiny.save(tmp_path / "source", "whisper", auto=transformers.AutoModelForSpeechSeq2Seq, **sizes | heads)
    assert any("it reads input_features" in w for w in lowbit.compress(source, "rtn4-hq", out, dry_run=True).warnings)


def test_targets_name_the_layers_of_an_unknown_architecture(source, out):
    tiny.edit_json(source / "config.json", lambda config: config.update(model_type="novel"))
    tiny.edit_tensors(source, lambda tensors: tensors.update({"mixer.weight": torch.randn(8, 64)}))
    report = lowbit.compress(source, {"quantize": {}, "targets": ["mixer", "*.1.mlp.down_proj"]}, out)
    assert [layer.name for layer in report.layers] == ["mixer", DOWN_PROJ]


def test_a_config_cannot_make_transformers_fetch_code(tmp_path, out):
    source = tiny.save_family(tmp_path / "source", "phi3")
    tiny.edit_json(source / "config.json", lambda config: config.update(attn_implementation="someone/kernel"))
    assert not lowbit.compress(source, "rtn4", out).warnings


def test_a_config_with_quoted_numbers_and_capitals(llama, source, tmp_path):
    def retype(config):
        config.update({key: str(value) for key, value in config.items() if type(value) in (int, float)})
        config.update(dtype="BFloat16", hidden_act=" SiLU", tie_word_embeddings="False", vocab_size=96.0)

    tiny.edit_json(source / "config.json", retype)
    for name, folder in (("clean", llama), ("typed", source)):
        lowbit.compress(folder, "rtn4", tmp_path / name)
    assert tiny.contents(tmp_path / "typed") == tiny.contents(tmp_path / "clean")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(llama, source, tmp_path, encoding):
    (source / "config.json").write_text((source / "config.json").read_text(), encoding, newline="\r\n")
    assert same_weights_as(llama, source, tmp_path)
    assert (tmp_path / "found/config.json").read_bytes() == (tmp_path / "expected/config.json").read_bytes()


@pytest.mark.parametrize("shard", ["../other.safetensors", "{}/other.safetensors", "a/../../other.safetensors"])
def test_an_index_cannot_point_outside_its_folder(source, tmp_path, out, shard):
    homes = dict.fromkeys(tiny.tensors(source), shard.format(tmp_path))
    (source / "model.safetensors").rename(tmp_path / "other.safetensors")
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    with pytest.raises(lowbit.InputError, match="outside its folder"):
        lowbit.compress(source, "rtn4", out)


def test_a_link_to_a_private_file_is_not_copied(source, tmp_path, out):
    (tmp_path / "secret").write_text("key")
    (source / "LICENSE").symlink_to(tmp_path / "secret")
    with pytest.raises(lowbit.InputError, match="outside any model"):
        lowbit.compress(source, "rtn4", out)


def test_a_config_past_the_nesting_limit(source, out):
    (source / "config.json").write_text('{"a":' * 40 + "1" + "}" * 40)
    with pytest.raises(lowbit.InputError, match="limit of 32 levels"):
        lowbit.compress(source, "rtn4", out)
