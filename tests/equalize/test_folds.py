"""Folding alone must keep the logits of stock transformers, in families for which lowbit has no entry."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

import any_family
import lowbit
import tiny
from lowbit.checkpoint.data import CPU
from lowbit.checkpoint.folder import open_checkpoint
from lowbit.equalize.balance import EqualizedModel
from lowbit.equalize.folds import UNTRACED
from lowbit.plan import make_plan
from lowbit.plan.source import measure
from lowbit.recipe.load import load_recipe
from lowbit.sources import open_model
from lowbit.targets import DEFAULT

# The least share of the compressed layers that is equalized. With four experts, a router spoils about half.
SHARES = {
    1.0: "qwen3_5 qwen3_vl gemma3 glm4 glm4v gpt_oss granite phi3 mistral3 smollm3 nemotron lfm2",
    0.7: "gemma4_moe phi nemotron_h falcon gpt_neox",
    0.6: "gemma4 llama4",
    0.4: "qwen3_5_moe qwen3_next qwen3_vl_moe glm4_moe glm_moe_dsa deepseek_v2 deepseek_v3 deepseek_v32 mistral4 "
    "granitemoe granitemoehybrid olmoe phimoe",
    0.25: "olmo2 olmo3 gemma3n_text",
}


@torch.no_grad()
def save_uneven(folder, case):
    """A float32 model whose gains, biases and columns differ, as trained ones do. Returns its logits."""
    if case not in any_family.CASES:
        pytest.skip(f"this transformers has no {case}")
    model = any_family.stock(case, any_family.save(folder, case), dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 and name.endswith(("weight", "bias")):
            parameter += torch.randn_like(parameter) * 0.2
            parameter[0] += 1
        elif parameter.ndim in (2, 3) and "embed" not in name:
            parameter *= (torch.randn(parameter.shape[-1]) * 0.5).exp()
    model.save_pretrained(folder)
    return any_family.logits(model)


def fold(source, folded):
    """Write the source with its folds applied and nothing rounded. Returns the share of layers that they reach."""
    stored, recipe = open_model(open_checkpoint(source)), load_recipe("rtn4-hq")[1]
    survey = stored.survey()
    plan = make_plan(DEFAULT, stored, survey, recipe, measure(DEFAULT, stored, survey, recipe))
    model = EqualizedModel.of(stored, plan.folds)
    model.balance(CPU, lowbit.Progress())
    assert all(factors.max() > 1.2 * factors.min() for factors in model.columns.values())
    tensors = {name: model.tensor(name, CPU) for name in model.specs()}
    for name, stack in stored.stacks.items():
        experts = [stack.join([tensors.pop(f"{module}.weight") for module in modules]) for modules in stack.experts]
        tensors[name] = torch.stack(experts)
    folded.mkdir()
    shutil.copy(source / "config.json", folded)
    save_file(tensors, folded / "model.safetensors", {"format": "pt"})
    return len(model.columns) / len(plan.layers)


@pytest.mark.parametrize(("case", "share"), [(c, share) for share, cases in SHARES.items() for c in cases.split()])
def test_traced_folds_keep_the_logits(tmp_path, out, case, share):
    expected = save_uneven(tmp_path / "source", case)
    assert fold(tmp_path / "source", out) >= share
    assert tiny.distance(any_family.logits(any_family.stock(case, out, dtype=torch.float32)), expected) < 5e-5


@pytest.mark.parametrize("case", ["qwen3_5", "nemotron_h", "gemma4_moe", "deepseek_v2"])
def test_the_output_verifies_with_no_tracing_and_is_rounded_better(tmp_path, out, monkeypatch, case):
    source = tmp_path / "source"
    save_uneven(source, case)
    recipe = {"quantize": {"bits": 4}}
    lowbit.compress(source, recipe | {"equalize": True}, out, verify=False)
    lowbit.compress(source, recipe, tmp_path / "plain", verify=False)
    monkeypatch.delattr("lowbit.equalize.proofs.prove_folds")
    equalized, plain = (lowbit.verify(folder, source=source) for folder in (out, tmp_path / "plain"))
    assert equalized.ok and equalized.source.mean_error < 0.9 * plain.source.mean_error


@pytest.mark.parametrize("kind", list(UNTRACED))
def test_tracing_gives_the_bytes_that_llamas_rules_give(tmp_path, out, monkeypatch, kind):
    source = tiny.save_family(tmp_path / "source", kind)
    lowbit.compress(source, "rtn4-hq", tmp_path / "by-rule", verify=False)
    monkeypatch.delitem(UNTRACED, kind)
    assert not lowbit.compress(source, "rtn4-hq", out, verify=False).warnings
    assert tiny.contents(out)["model.safetensors"] == tiny.contents(tmp_path / "by-rule")["model.safetensors"]


@pytest.mark.parametrize("kind", ["phi3", "llama"])
def test_a_checkpoint_with_code_of_its_own_is_not_equalized(tmp_path, out, kind):
    source = tiny.save_family(tmp_path / "source", kind)
    own = {"AutoModelForCausalLM": f"modeling.{kind.title()}ForCausalLM"}
    tiny.edit_json(source / "config.json", lambda config: config.update(auto_map=own))
    assert any("code of its own" in found for found in lowbit.compress(source, "rtn4-hq", out, verify=False).warnings)
    norm = "model.layers.0.input_layernorm.weight"
    assert tiny.tensors(out)[norm].equal(tiny.tensors(source)[norm])


@pytest.mark.parametrize(
    "damage", [{"producer": "gone"}, {"consumers": []}, {"head": 0}, {"first": 1}, {"repeats": 7}, {"head": "x"}]
)
def test_a_damaged_record_of_folds_is_named(llama, out, damage):
    lowbit.compress(llama, "rtn4-hq", out, verify=False)
    tiny.edit_json(out / "lowbit.json", lambda manifest: manifest["folds"][0].update(damage))
    with pytest.raises(lowbit.InputError, match=r"lowbit\.json is damaged \(folds"):
        lowbit.evaluate(out, llama, plot=out.parent / "errors.png", windows=1, context=8)
