"""2:4 from recipe to checkpoint."""

import itertools
import json

import pytest
import torch

import lowbit
import tiny
from tiny import DOWN_PROJ

CALIBRATION = {"calibration": {"samples": 16, "length": 64}}
STACKS = [
    {"type": kind, "group_size": group, "activations": activations}
    for kind, group, activations in itertools.product(("int", "fp8"), ("channel", "tensor"), ("token", "tensor"))
]


def unpack(tensors, name):
    """The format's definition, written plainly."""
    rows, columns = tensors[f"{name}.shape"].flatten().tolist()
    mask = torch.tensor(
        [[row[j // 8] >> j % 8 & 1 for j in range(columns)] for row in tensors[f"{name}.bitmask"].tolist()]
    )
    assert (mask.view(-1, 4).sum(1) == 2).all()
    matrix = torch.zeros(rows, columns)
    matrix[mask.bool()] = tensors[f"{name}.compressed"].float().flatten()
    return matrix * tensors.get(f"{name}.weight_scale", torch.ones(1)).float()


@pytest.mark.parametrize("quantize", [None, *STACKS], ids=lambda q: "-".join(q.values()) if q else "bf16")
def test_every_stack(talker, text, out, quantize, device):
    recipe = {"prune": {"method": "wanda"}, "quantize": quantize} | CALIBRATION
    report = lowbit.compress(talker, recipe, out, calibration=text, device=device, verify=False)
    stored, source = tiny.tensors(out), tiny.tensors(talker)
    for name, ours in tiny.decoded(out).items():
        assert torch.equal(unpack(stored, name).bfloat16(), ours)
        kept = ours != 0
        assert tiny.distance(ours[kept], source[f"{name}.weight"][kept]) <= (0.04 if quantize else 0)
        assert (
            stored[f"{name}.compressed"].nbytes + stored[f"{name}.bitmask"].nbytes
            == ours.nbytes * (5 if quantize else 9) / 16
        )
        assert (f"{name}.input_scale" in stored) == bool(quantize and quantize["activations"] == "tensor")
    assert "refuse sparse-24-bitmask" in report.warnings[0]
    assert {r.name: r.loads for r in report.readers}.items() >= {"vLLM": False, "transformers": False}.items()
    verdict = lowbit.verify(out, source=talker, backend="cuda" if device == "cuda" else "reference")
    assert verdict.ok and verdict.kernels.layers == 14 and verdict.kernels.largest_deviation < 0.005
    assert lowbit.inspect(out).schemes == report.schemes


def test_better_methods_cost_less_and_the_cost_is_told(cli, talker, text, tmp_path, device):
    costs, held_out = [], tmp_path / "held_out.txt"
    held_out.write_text(tiny.as_words(tiny.random_ids(1100, seed=1)))
    for i, prune in enumerate([{"method": "magnitude"}, {"method": "sparsegpt"}, {"refine": 4}]):
        recipe = {"prune": prune, "calibration": {"samples": 40, "length": 64}}
        report = lowbit.compress(talker, recipe, tmp_path / str(i), calibration=text, eval_data=held_out, device=device)
        assert report.damaging == (i == 0)
        costs.append(report.quality.kl)
    assert costs[0] > costs[1] > costs[2] == lowbit.evaluate(tmp_path / "2", talker, text=held_out, device=device).kl
    summary = cli("compress", talker, "-r", "sparse24-magnitude", "-o", tmp_path / "told")
    assert all(
        phrase in summary.out + summary.err
        for phrase in ("perplexity", "KL ", "transformers up to 5.9", "format: dense")
    )


@pytest.mark.parametrize("recipe", ["sparse24", "sparse24-magnitude"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_model_that_is_sparse_already_is_packed_exactly_with_no_calibration(tmp_path, out, recipe, dtype, device):
    def thin(tensors):
        for name in (name for name in tensors if "_proj" in name):
            tensors[name] *= (torch.rand(tensors[name].numel() // 4, 4).argsort(1) < 2).view(tensors[name].shape)
            tensors[name][0, :6] = 0

    source, stages = tiny.save(tmp_path / "source", dtype=dtype), []
    tiny.edit_tensors(source, thin)
    progress = lowbit.Progress()
    progress.start = lambda stage, *_: stages.append(stage)
    assert not lowbit.compress(source, recipe, out, device=device, progress=progress).damaging
    assert stages == ["Planning", "Compressing", "Verifying"]
    lowbit.decompress(out, tmp_path / "dense")
    after = tiny.tensors(tmp_path / "dense")
    assert all(torch.equal(after[name], tensor) for name, tensor in tiny.tensors(source).items())


@pytest.mark.parametrize("quantize", [None, {"type": "fp8", "activations": "token"}, {"bits": 4, "symmetric": False}])
def test_the_dense_format_stores_zeros_and_no_sparsity_metadata(talker, out, quantize):
    recipe = {"prune": {"method": "magnitude"}, "quantize": quantize, "format": "dense"}
    report = lowbit.compress(talker, recipe, out)
    assert "spars" not in (out / "config.json").read_text() and all(reader.loads for reader in report.readers)
    model = tiny.load(out)
    tiny.logits(model)
    for layer in report.layers:
        assert (model.get_submodule(layer.name).weight.view(-1, 4) != 0).sum(1).max() == 2
    assert lowbit.verify(out, source=talker).ok


@pytest.mark.parametrize("quantize", [None, STACKS[0]])
def test_current_transformers_raises_and_does_not_load_random_weights(talker, tmp_path, out, quantize):
    lowbit.compress(talker, {"prune": {"method": "magnitude"}, "quantize": quantize}, out, verify=False)
    with pytest.raises(ValueError, match=r"needs compressed-tensors 0\.14"):
        tiny.load(out)
    lowbit.decompress(out, tmp_path / "dense")
    assert json.loads((tmp_path / "dense" / "config.json").read_text()) == json.loads(
        (talker / "config.json").read_text()
    )
    assert torch.equal(tiny.load(tmp_path / "dense").get_submodule(DOWN_PROJ).weight, tiny.decoded(out)[DOWN_PROJ])


@pytest.mark.parametrize(
    ("suffix", "value", "message"),
    [("bitmask", 0b00110111, "is not 2:4"), ("bitmask", 0b00010011, "is not 2:4"), ("shape", 60, "needs")],
)
def test_a_wrong_mask_or_shape_fails_verification(cli, talker, out, suffix, value, message):
    lowbit.compress(talker, "sparse24-magnitude", out, verify=False)
    tiny.edit_tensors(out, lambda tensors: tensors[f"{DOWN_PROJ}.{suffix}"][1, 0].fill_(value))
    result = cli("verify", out, "--json")
    first = result.json["files"]["problems"][0]
    assert result.status == 1 and DOWN_PROJ in first and message in first


def test_a_width_that_is_no_multiple_of_4_is_refused_in_the_plan(tmp_path, out):
    source = tiny.save(tmp_path / "source", intermediate_size=66)
    with pytest.raises(lowbit.InputError, match=r"multiple of 4, and model.layers.\{0-1\}.mlp.down_proj has 66"):
        lowbit.compress(source, "sparse24", out, dry_run=True)


@pytest.mark.parametrize("pattern", ["2:4", '"2:4"', "124", "'2 : 4'"])
def test_the_pattern_quoted_or_not(talker, tmp_path, out, pattern):
    (tmp_path / "r.yaml").write_text(f"prune:\n  method: Magnitude\n  pattern: {pattern}\nequalize: false\n")
    assert lowbit.compress(talker, tmp_path / "r.yaml", out, dry_run=True).schemes[0].scheme == "2:4"


def test_a_sparse_checkpoint_can_be_quantized_later(talker, tmp_path, out):
    lowbit.compress(talker, "sparse24-magnitude", tmp_path / "sparse", verify=False)
    assert max(layer.error for layer in lowbit.compress(tmp_path / "sparse", "sparse24-int8", out).layers) < 0.01
