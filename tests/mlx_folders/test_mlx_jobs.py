"""MLX folders, as far as they can be judged without mlx-lm."""

import json
import re

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import lowbit
import mlx_models
import tiny
from lowbit.formats import FORMATS
from lowbit.formats.mlx import BITS, GROUPS, grid_of
from lowbit.methods.rtn import round_to_nearest
from lowbit.quant.scheme import Layer, Scheme
from tiny import DOWN_PROJ, Q_PROJ

MLX = FORMATS["mlx"]


def plainly_decoded(words, scales, biases, bits):
    """Each row as one long integer, in float64."""
    streams = [int.from_bytes(row.numpy().tobytes(), "little") for row in words]
    codes = [[stream >> at & 2**bits - 1 for at in range(0, 32 * words.shape[1], bits)] for stream in streams]
    groups = torch.tensor(codes).view(*scales.shape, -1)
    return (groups * scales.double()[..., None] + biases.double()[..., None]).flatten(1)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@given(
    st.sampled_from(BITS),
    st.sampled_from(GROUPS),
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    st.booleans(),
    st.integers(0, 1000),
)
def test_the_affine_type_round_trips(bits, group, dtype, clip, seed):
    torch.manual_seed(seed)
    matrix = (torch.randn(5, 3 * group) + torch.randn(5, 1)) * torch.tensor([[0], [1e-3], [0.1], [1], [300]])
    layer = Layer("layer", *matrix.shape, dtype, Scheme(grid_of(bits, group, dtype)), "mlx")
    weights = round_to_nearest(matrix, layer.grid, clip)
    tensors = MLX.encode(weights, layer)
    assert MLX.decode(tensors, layer).fingerprint() == weights.fingerprint()
    expected = plainly_decoded(tensors["weight"], tensors["scales"], tensors["biases"], bits)
    assert tiny.distance(weights.dense(), expected) < 1e-6
    assert tiny.distance(expected, matrix) < 2.5 / (2**bits - 1)


def test_scales_may_be_negative_or_zero():
    layer = Layer("layer", 1, 96, torch.float16, Scheme(grid_of(4, 32, torch.float16)), "mlx")
    words = torch.arange(48, dtype=torch.uint8).view(1, 48).view(torch.uint32)
    scales, biases = torch.tensor([[[-0.5, 0, 2]], [[1, 3, 0]]], dtype=torch.float16)
    found = MLX.decode({"weight": words, "scales": scales, "biases": biases}, layer).dense()
    assert torch.equal(found.double(), plainly_decoded(words, scales, biases, 4))


def test_every_command_takes_the_output(talker, text, tmp_path, out, device):
    report = lowbit.compress(talker, "mlx4", out, reader="mlx", device=device)
    assert [(use.scheme, use.layers) for use in report.schemes] == [("affine4, group 64, asymmetric", 16)]
    checked = lowbit.verify(out, source=talker, backend="reference" if device == "cpu" else "cuda")
    assert checked.ok and checked.kernels.layers == 16
    lowbit.decompress(out, tmp_path / "dense")
    loaded = lowbit.load(out, device=device)
    found = loaded(input_ids=tiny.IDS.to(device)).logits.cpu()
    assert tiny.distance(found, tiny.logits(tiny.load(tmp_path / "dense"))) < 0.05
    assert 0 < lowbit.evaluate(out, source=talker, text=text, device=device).kl < 0.1


def test_the_card_has_the_tags_and_the_command(source, out):
    (source / "README.md").write_text("---\nlibrary_name: transformers\npipeline_tag: image-text-to-text\n---\n")
    lowbit.compress(source, "mlx8", out)
    _, front, body = (out / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(front) == {
        "tags": ["lowbit", "mlx"],
        "library_name": "mlx",
        "pipeline_tag": "text-generation",
    }
    assert "mlx_lm.generate --model MODEL" in body


def test_transformers_raises_on_it(llama, out):
    lowbit.compress(llama, "mlx8", out)
    with pytest.raises((ValueError, RuntimeError), match=r"quant|mismatch"):
        tiny.load(out)


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5_moe_text"])
def test_experts_are_stacked_and_read_back(tmp_path, out, kind, device):
    source = mlx_models.save(tmp_path / "source", kind)
    lowbit.compress(source, mlx_models.MIXED, out, max_kl="none", device=device)
    stacks = {
        name: tensor.shape
        for name, tensor in tiny.tensors(out).items()
        if re.search(r"(mlp|experts)\.down_proj\.(?!bias$)", name)
    }
    assert len(stacks) == 6 and {shape[:2] for shape in stacks.values()} == {(4, 64)}
    checked = lowbit.verify(out, source=source, backend="reference" if device == "cpu" else "cuda")
    assert checked.ok and checked.source.mean_error < 0.15


def test_text_and_distillation_each_help(talker, text, tmp_path, device):
    base = {"format": "mlx", "equalize": True, "calibration": {"samples": 16, "length": 32, "own": 0}}
    gptq = base | {"quantize": {"method": "gptq", "bits": 3}}
    recipes = [base | {"quantize": {"bits": 3}}, gptq, gptq | {"distill": {"steps": 16, "batch": 4}}]
    losses = []
    for number, recipe in enumerate(recipes):
        folder = tmp_path / str(number)
        lowbit.compress(talker, recipe, folder, calibration=text if number else None, max_kl="none", device=device)
        losses.append(lowbit.evaluate(folder, source=talker, text=text, device=device).kl)
    assert losses == sorted(losses, reverse=True)


def test_a_budget_takes_only_its_widths(talker, text, out):
    recipe = {"format": "mlx", "quantize": {}, "calibration": {"samples": 4, "length": 32, "own": 0}}
    lowbit.compress(talker, recipe, out, bits=7, calibration=text, max_kl="none")
    assert {layer.bits for layer in lowbit.inspect(out).layers if ".layers." in layer.name} <= set(BITS)
    assert any(isinstance(own, dict) for own in config_of(out)["quantization"].values())


def test_a_budget_s_report_does_not_list_each_stack_of_experts(cli, tmp_path, out):
    (recipe := tmp_path / "recipe.yaml").write_text(
        "{format: mlx, quantize: {}, calibration: {samples: 2, length: 16}}"
    )
    printed = cli("compress", mlx_models.save(tmp_path / "source", "mixtral"), "-r", recipe, "--bits", 5, "-o", out).out
    assert ".experts.*." in (out / "recipe.yaml").read_text() and "Widths" in printed and "Matched" not in printed


def test_the_saved_recipe_writes_the_same_folder(tmp_path, out):
    source = mlx_models.save(tmp_path / "source", "qwen2")
    lowbit.compress(source, mlx_models.MIXED, out, max_kl="none")
    lowbit.compress(source, out / "recipe.yaml", tmp_path / "again", max_kl="none")
    assert tiny.contents(tmp_path / "again") == tiny.contents(out)


def test_a_tied_table_that_is_stored_as_the_head(tmp_path, out):
    source = tiny.save(tmp_path / "source", tie_word_embeddings=True)
    lowbit.compress(source, "mlx8", tmp_path / "usual")
    tiny.edit_tensors(source, lambda found: found.update({"lm_head.weight": found.pop("model.embed_tokens.weight")}))
    lowbit.compress(source, "mlx8", out)
    assert tiny.contents(out)["model.safetensors"] == tiny.contents(tmp_path / "usual")["model.safetensors"]


def test_groups_follow_the_widths(tmp_path, out):
    source = tiny.save(tmp_path / "source", intermediate_size=96, num_attention_heads=2, head_dim=24)
    report = lowbit.compress(source, "mlx8", out)
    assert config_of(out)["quantization"][DOWN_PROJ] == {"group_size": 32, "bits": 8, "mode": "affine"}
    assert tiny.tensors(out)["model.layers.0.self_attn.o_proj.weight"].dtype == torch.bfloat16
    assert sum("Smaller groups" in warning or "no multiple of 32" in warning for warning in report.warnings) == 2


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ({"quantize": {"bits": 7}}, "no type of 7 bits"),
        ({"quantize": {"group_size": "channel"}}, "no groups of channel"),
        ({"quantize": {"type": "nvfp4"}}, "Use int or mxfp4"),
        ({"quantize": {"method": "ternary"}}, "no ternary"),
        ({"quantize": {"activations": "token"}}, "Remove 'activations'"),
        ({"prune": {"method": "magnitude"}}, "no place for 'prune'"),
        ({"quantize": {}, "budget": {"bits": 7, "choices": [7]}}, "none of them"),
    ],
)
def test_recipes_that_it_cannot_hold(llama, out, recipe, words):
    with pytest.raises(lowbit.InputError, match=words):
        lowbit.compress(llama, {"format": "mlx"} | recipe, out)


def test_a_stack_has_one_scheme(tmp_path, out):
    recipe = {"format": "mlx", "quantize": {}, "ignore": "*.experts.1.w2"}
    with pytest.raises(lowbit.InputError, match="Treat them alike"):
        lowbit.compress(mlx_models.save(tmp_path / "source", "mixtral"), recipe, out)


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act as silu"),
        ("llama", {"rope": {"rope_type": "dynamic", "factor": 2.0}}, "no 'dynamic' RoPE"),
        ("llama", {"rope": mlx_models.ROPES["yarn"] | {"attention_factor": 2.0}}, "attention_factor"),
        ("llama", {"rope": mlx_models.ROPES["yarn"] | {"truncate": False}}, "truncate"),
        ("mistral", {"sliding_window": 8}, "right only up to 8 tokens"),
        ("phi3", {"rope": mlx_models.ROPES["longrope"] | {"short_factor": [1.0] * 4}}, "long_factor to short"),
        ("qwen2", {"head_dim": 32}, "head_dim as 16"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("qwen3_moe", {"rope": mlx_models.ROPES["yarn"]}, "no 'yarn' RoPE"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "even intervals"),
        ("opt", {"ffn_dim": 64}, "does not know how mlx-lm computes a 'opt'"),
        ("llama", {"auto": tiny.FAMILIES["bert"]["auto"]}, "no place for score"),
    ],
)
def test_what_mlx_lm_would_misread_is_refused(tmp_path, out, kind, changes, words):
    with pytest.raises(lowbit.InputError, match=words):
        lowbit.compress(mlx_models.save(tmp_path / "source", kind, **changes), "mlx8", out)
    assert not out.exists()


def test_gpt_oss_s_unrounded_ramp_is_named(tmp_path, out):
    source = mlx_models.save(tmp_path / "source", "gpt_oss", mlx_models.ROPES["yarn"] | {"truncate": False})
    assert "truncate: false" in " ".join(lowbit.compress(source, "mlx8", out, dry_run=True).warnings)


def test_the_config_has_the_keys_that_it_reads_and_none_by_chance(tmp_path, out):
    source = mlx_models.save(tmp_path / "source", "llama", mlx_models.LINEAR)
    tiny.edit_json(source / "config.json", lambda c: c.update(model_file="own.py", rope_traditional=True))
    tiny.edit_json(source / "config.json", lambda c: c.pop("tie_word_embeddings"))
    lowbit.compress(source, "mlx8", out)
    config = config_of(out)
    assert (config["rope_theta"], config["rope_scaling"]["factor"], config["tie_word_embeddings"]) == (700, 3, False)
    assert config.keys().isdisjoint({"model_file", "rope_traditional"})


@pytest.mark.parametrize(
    ("recipe", "reader", "words"), [("rtn4", "mlx", "Use mlx4"), ("mlx8", "vllm", "run it in mlx")]
)
def test_another_reader_is_refused(llama, out, recipe, reader, words):
    with pytest.raises(lowbit.InputError, match=words):
        lowbit.compress(llama, recipe, out, reader=reader)


@pytest.mark.parametrize("bits", [3, 7, 0, "four", None])
def test_a_config_that_disagrees_with_the_tensors(llama, out, bits):
    lowbit.compress(llama, "mlx8", out)
    (out / "lowbit.json").unlink()
    tiny.edit_json(out / "config.json", lambda config: config["quantization"].update({Q_PROJ: {"bits": bits}}))
    with pytest.raises(lowbit.InputError, match=Q_PROJ):
        lowbit.inspect(out)
