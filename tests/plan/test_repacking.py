"""Sources that are quantized already."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lowbit
import tiny
from lowbit.checkpoint.data import CPU
from lowbit.checkpoint.folder import open_checkpoint
from lowbit.quant.grid import Block, IntGrid
from lowbit.quant.weights import Weights, can_represent, regrid
from lowbit.sources import open_model
from tiny import DOWN_PROJ, Q_PROJ

FOREIGN = Path(__file__).parents[1] / "sources/foreign"
FEW = {"samples": 2, "length": 8}


def matrices(folder):
    stored = open_model(open_checkpoint(folder))
    return {name: stored.matrix(name, CPU) for name in stored.layers}


def assert_repacked(source, recipe, out):
    report = lowbit.compress(source, recipe, out)
    assert any("Repacked" in w for w in report.warnings) and not any("twice" in w for w in report.warnings)
    before, after = matrices(source), matrices(out)
    assert before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in before)
    assert lowbit.verify(out, source=source, backend="reference").ok
    return report


@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        ("awq", {"group_size": 32, "symmetric": False}),
        ("awq-experts", {"bits": 8}),
        ("gptq3", {"bits": 4, "group_size": 16}),
        ("gptq4", {"method": "gptq", "symmetric": "auto", "clip": True}),
        ("gptq8", {"bits": 8}),
        ("gptq-experts", {}),
    ],
)
def test_other_tools_codes_are_kept(name, quantize, tmp_path, out):
    assert_repacked(FOREIGN / name, {"quantize": quantize, "equalize": True}, out)
    lowbit.decompress(FOREIGN / name, tmp_path / "dense")
    with torch.no_grad():
        found, expected = (tiny.load(folder)(tiny.IDS % 32).logits for folder in (out, tmp_path / "dense"))
    assert tiny.distance(found, expected) < 2e-3 and "errors are measured from that" in (out / "README.md").read_text()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("nvfp4", {"quantize": {"type": "nvfp4", "activations": "group"}, "calibration": FEW}),
        ("mxfp4", "mxfp4"),
        ({"quantize": {"type": "mxfp8"}}, {"quantize": {"type": "mxfp8", "activations": "group"}}),
        ({"quantize": {"type": "fp8", "group_size": "32x64"}}, {"quantize": {"type": "fp8", "group_size": "32x32"}}),
        ("w8a8-int8", "rtn8"),
        ("rtn4", "w4a8"),
        ({"prune": {"method": "magnitude"}, "quantize": {"activations": "token"}},) * 2,
    ],
    ids=str,
)
def test_every_grid_holds_its_own_codes(llama, tmp_path, out, first, second):
    lowbit.compress(llama, first, tmp_path / "first")
    assert_repacked(tmp_path / "first", second, out)


def test_gpt_oss_keeps_its_experts(tmp_path, out):
    source = tiny.save(tmp_path / "source", "gpt_oss", num_local_experts=2, num_experts_per_tok=1, head_dim=16)
    lowbit.compress(source, "mxfp4", tmp_path / "first")
    assert_repacked(tmp_path / "first", "mxfp4", out)


def test_fp16_scales_in_a_bf16_model_stay_fp16(tmp_path, out):
    lowbit.compress(FOREIGN / "gptq4", "rtn4", tmp_path / "first")
    tiny.edit_json(tmp_path / "first/config.json", lambda config: config.update(dtype="bfloat16"))
    assert "scales stay float16" in assert_repacked(tmp_path / "first", "rtn8", out).warnings[0]
    assert tiny.load(out)(tiny.IDS % 32).logits.isfinite().all()


def test_fused_layers_whose_global_scales_differ_are_rounded_again(llama, tmp_path, out):
    lowbit.compress(llama, "nvfp4", tmp_path / "first")
    tiny.edit_tensors(tmp_path / "first", lambda tensors: tensors[f"{Q_PROJ}.weight_global_scale"].mul_(3))
    assert any(
        "twice, so that the errors add up: 3 layers" in w
        for w in lowbit.compress(tmp_path / "first", "nvfp4", out).warnings
    )
    assert len({float(tiny.tensors(out)[f"{Q_PROJ[:-6]}{x}_proj.weight_global_scale"]) for x in "qkv"}) == 1


@pytest.mark.parametrize(
    ("name", "advice"),
    [("awq", "'bits: 4, group_size: 32, symmetric: false' would"), ("awq-experts", "'bits: 8,"), ("g_idx", "result.")],
)
def test_a_second_rounding_is_said(name, advice, tmp_path, out):
    (warning,) = lowbit.compress(FOREIGN / name, "rtn4", out).warnings
    assert "Rounded twice" in warning and advice in warning
    before, after = matrices(FOREIGN / name), matrices(out)
    assert all(0 < tiny.distance(after[layer], before[layer]) < 0.15 for layer in before)


def test_repacked_calibrated_and_dense_layers_together(llama, tmp_path, out):
    lowbit.compress(llama, "rtn4", tmp_path / "first")
    narrower = {"match": "*.0.mlp.*", "quantize": {"bits": 3}}
    recipe = {"quantize": {"method": "gptq"}, "overrides": [narrower], "ignore": [DOWN_PROJ], "calibration": FEW}
    report = lowbit.compress(tmp_path / "first", recipe | {"equalize": True}, out)
    assert [warning.split()[0] for warning in report.warnings[:3]] == ["Repacked", "Rounded", "Decoded,"]
    assert all((layer.error > 0) == (".0.mlp." in layer.name) for layer in report.layers)
    assert torch.equal(tiny.tensors(out)[f"{DOWN_PROJ}.weight"], tiny.decoded(tmp_path / "first")[DOWN_PROJ])


BLOCKS = st.sampled_from([Block(1, None), Block(1, 8), Block(1, 16), Block(1, 24), Block(1, 48)])
GRIDS = st.builds(IntGrid, st.integers(2, 8), BLOCKS, st.just(torch.float32), st.booleans())


@given(GRIDS, st.lists(GRIDS, min_size=8, max_size=8))
def test_a_grid_that_holds_another_gives_the_same_matrix(old, candidates):
    generator, counts = torch.Generator().manual_seed(0), old.block.counts((5, 48))
    least, most = old.limits
    codes, zeros = (torch.randint(least, most + 1, s, generator=generator).to(torch.int8) for s in ((5, 48), counts))
    weights = Weights(codes, old, torch.randn(counts, generator=generator), zeros if old.zero_points else None)
    assert can_represent(old, old, (5, 48))
    for new in (grid for grid in (old, *candidates) if can_represent(grid, old, (5, 48))):
        moved = regrid(weights, new)
        assert torch.equal(moved.dense(), weights.dense()) and moved.scales.shape == new.block.counts((5, 48))
        assert new.limits[0] <= moved.codes.min() and moved.codes.max() <= new.limits[1]
