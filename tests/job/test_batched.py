"""Experts that are compressed and verified in batches, judged by the same work done one by one."""

import pytest
import torch

import lowbit
import tiny
from lowbit.checkpoint import data
from lowbit.models import stored
from lowbit_kernels import ExpertLinear

EXPERT = "model.layers.1.mlp.experts.2.up_proj"
RECIPES = {
    **{name: name for name in ("rtn4", "rtn4-hq", "w8a8-fp8", "fp8-block", "w4a8", "nvfp4", "mxfp4")},
    "int3": {"quantize": {"bits": 3, "group_size": 32}},
}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 5, "num_experts_per_tok": 2}
    folder = tiny.save(tmp_path_factory.mktemp("models") / "mixture", "qwen3_moe", **sizes)
    tiny.edit_tensors(folder, lambda tensors: tensors[f"{EXPERT}.weight"].mul_(2.0**-50))  # its squares underflow
    return folder


def backend(device):
    return "cuda" if device == "cuda" else "reference"


@pytest.mark.parametrize("recipe", RECIPES)
def test_batches_write_the_same_bytes(mixture, tmp_path, out, monkeypatch, recipe, device):
    written, write = [], stored.Batch.write
    with monkeypatch.context() as patch:
        patch.setattr(stored, "_MOST_LAYERS", 4)  # so that a gate and its up projection get parted
        patch.setattr(data, "CHUNK_BYTES", 16 << 20 if device == "cuda" else 20_000)
        patch.setattr(stored.Batch, "write", lambda batch, *rest: written.extend(batch.names) or write(batch, *rest))
        lowbit.compress(mixture, RECIPES[recipe], out, device=device, verify=False)
    report = lowbit.verify(out, source=mixture, backend=backend(device))
    assert len(written) == 30 and report.ok and report.kernels.layers >= 30
    monkeypatch.setattr(stored, "_MOST_LAYERS", 1)
    lowbit.compress(mixture, RECIPES[recipe], tmp_path / "singly", device=device, verify=False)
    assert tiny.contents(out) == tiny.contents(tmp_path / "singly")


def test_damage_is_laid_at_one_experts_door(mixture, tmp_path, out, device):
    lowbit.compress(mixture, "rtn4", out, device=device, verify=False)
    tiny.edit_tensors(out, lambda tensors: tensors[f"{EXPERT}.weight_scale"][3].fill_(torch.nan))
    problems = lowbit.verify(out, backend=backend(device)).files.problems
    assert [problem for problem in problems if "experts" in problem] == [f"{EXPERT} decodes to NaN or Inf."]

    source = tiny.save_family(tmp_path / "source", "qwen3_moe")
    tiny.edit_tensors(source, lambda tensors: tensors[f"{EXPERT}.weight"][3].fill_(torch.inf))
    with pytest.raises(lowbit.InputError, match=f"{EXPERT}.weight holds Inf"):
        lowbit.compress(source, "rtn4", tmp_path / "again", device=device)


@pytest.mark.parametrize("recipe", ["rtn4", "ternary-vllm", "sparse24-magnitude"])
def test_experts_are_verified_on_the_expert_kernel(mixture, out, monkeypatch, recipe, device):
    lowbit.compress(mixture, recipe, out, verify=False)
    assert lowbit.verify(out, backend=backend(device)).ok
    forward = ExpertLinear.forward
    monkeypatch.setattr(ExpertLinear, "forward", lambda *arguments: forward(*arguments).roll(1, 0))
    failed = lowbit.verify(out, backend=backend(device)).kernels.problems
    assert len(failed) >= 29 and all(".experts." in problem for problem in failed)
