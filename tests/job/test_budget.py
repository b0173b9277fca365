import itertools
import re
import shutil

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import lowbit
import tiny
from lowbit.job.budget import knapsack
from lowbit.training.sensitivity import fisher_information

RECIPE = {"equalize": True, "quantize": {"group_size": 32}, "calibration": {"samples": 4, "length": 32}}
OPTIONS = st.lists(st.tuples(st.integers(1, 40), st.integers(0, 50)), min_size=1, max_size=4)


def folder_size(folder):
    return sum(map(len, tiny.contents(folder).values()))


def widths(report):
    return {layer.name: int(re.search(r"int(\d)", layer.scheme)[1]) for layer in report.layers}


@given(st.lists(OPTIONS, min_size=1, max_size=5), st.integers(0, 100))
def test_the_choice_is_the_best_of_all_that_fit(lists, room):
    sizes, costs = ([[option[i] for option in options] for options in lists] for i in (0, 1))
    capacity = sum(map(min, sizes)) + room
    fitting = [choice for choice in itertools.product(*lists) if sum(size for size, _ in choice) <= capacity]
    chosen = tuple(options[i] for options, i in zip(lists, knapsack(sizes, costs, capacity), strict=True))
    assert chosen in fitting
    assert sum(cost for _, cost in chosen) == min(sum(cost for _, cost in choice) for choice in fitting)


def test_the_folder_fits_its_size_and_its_recipe_gives_it_again(tmp_path, text, out, device):
    source = tiny.add_tokenizer(
        tiny.save(tmp_path / "source", hidden_size=256, intermediate_size=512, num_hidden_layers=4)
    )
    report = lowbit.compress(source, RECIPE, out, size="1.5MB", calibration=text, device=device)
    assert 0.98 * 1.5e6 <= folder_size(out) <= 1.5e6
    assert len(set(widths(report).values())) > 1
    assert not any("budget" in warning or "not used" in warning for warning in report.warnings)
    assert "budget" not in yaml.safe_load((out / "recipe.yaml").read_text())
    lowbit.compress(source, out / "recipe.yaml", tmp_path / "again", device=device)
    assert (out / "model.safetensors").read_bytes() == (tmp_path / "again/model.safetensors").read_bytes()
    lowbit.decompress(out, tmp_path / "dense")
    assert tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(tiny.load(tmp_path / "dense"))) < 0.02


def test_bits_go_to_the_layers_that_matter(tmp_path, text, out, cli):
    source = tiny.add_tokenizer(tiny.save(tmp_path / "source", initializer_range=0.1))
    tiny.edit_tensors(source, lambda tensors: tensors[f"{tiny.DOWN_PROJ}.weight"].mul_(1e-3))
    assert cli("compress", source, "-r", "rtn4", "--bits", 4.5, "--calibration", text, "-o", out).status == 0
    report = lowbit.inspect(out)
    found, sizes = widths(report), {layer.name: layer.shape[0] * layer.shape[1] for layer in report.layers}
    assert 4.4 <= sum(found[name] * sizes[name] for name in found) / sum(sizes.values()) <= 4.5
    assert found[tiny.DOWN_PROJ] == found["model.layers.1.mlp.up_proj"] == 2


def test_experts_share_a_width_and_overrides_and_choices_hold(tmp_path, out):
    source = tiny.save_family(tmp_path / "source", "qwen3_moe")
    overrides = [{"match": "*.o_proj", "quantize": {"group_size": 64}}]
    found = widths(
        lowbit.compress(source, RECIPE | {"overrides": overrides, "budget": {"bits": 3, "choices": [8, 2]}}, out)
    )
    assert {bits for name, bits in found.items() if ".experts." in name} == {2}
    assert {bits for name, bits in found.items() if "o_proj" in name} == {4}
    assert found[tiny.Q_PROJ] == 8
    assert tiny.logits(tiny.load(out)).isfinite().all()


def test_an_impossible_size_is_refused_with_one_that_works(talker, text, out):
    with pytest.raises(lowbit.InputError, match="smallest") as refusal:
        lowbit.compress(talker, RECIPE, out, size=1000)
    smallest = re.search(r"gives is ([\d.]+)MB", str(refusal.value))[1]
    lowbit.compress(talker, RECIPE, out, size=f"{smallest}MB", calibration=text)
    assert folder_size(out) <= float(smallest) * 1e6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rtn4", "--bits", "1.5"], "The least that this recipe gives is 2."),
        (["rtn4", "--bits", "nan"], "budget.bits"),
        (["rtn4", "--size", "2,5GB"], "--size '2,5GB' is no size"),
        (["rtn4", "--size", "1GB", "--bits", "4"], "either a size"),
        (["nvfp4", "--bits", "4"], "integer weights"),
        (["sparse24", "--bits", "4"], "integer weights"),
    ],
)
def test_a_budget_that_means_nothing_is_refused(talker, out, cli, arguments, message):
    result = cli("compress", talker, "-o", out, "-r", *arguments)
    assert (result.status, message in result.err, out.exists()) == (2, True, False), result.err


@pytest.mark.parametrize("size", [250_000, 290_000])
def test_the_size_counts_all_that_the_card_inherits(talker, text, tmp_path, out, size):
    source = shutil.copytree(talker, tmp_path / "source")
    (source / "README.md").write_text(f"---\nextra_gated_prompt: {'terms ' * 25_000}\n---\n{'words ' * 2000}")
    report = lowbit.compress(source, RECIPE, out, size=size, calibration=text, max_kl="none")
    assert report.folder_bytes == folder_size(out) <= size


def test_a_short_text_is_filled_up_with_the_models_own(talker, tmp_path, out, monkeypatch):
    (tmp_path / "short.txt").write_text(tiny.as_words(tiny.random_ids(40)))
    seen = []
    monkeypatch.setattr("lowbit.job.budget.fisher_information", lambda *a: seen.append(a[2]) or fisher_information(*a))
    lowbit.compress(talker, RECIPE, out, bits=5, calibration=tmp_path / "short.txt")
    windows = [sample.tokens[0].tolist() for sample in seen[0]]
    assert [*map(len, windows)] == [32] * 4 and tiny.random_ids(40)[:32].tolist() in windows


def test_the_report_gives_each_layers_width_in_a_few_lines(cli, talker, text, out):
    printed = cli("compress", talker, "-r", "rtn4", "--bits", 5, "--calibration", text, "-o", out).out
    found = widths(lowbit.inspect(out))
    digits = "".join(str(found[f"model.layers.{i}.mlp.down_proj"]) for i in range(2))
    assert re.search(rf"mlp.down_proj +{digits}\n", printed) and "Matched" not in printed


def test_nothing_is_measured_when_the_widest_choice_fits(talker, out, monkeypatch):
    monkeypatch.delattr("lowbit.job.budget.fisher_information")
    assert set(widths(lowbit.compress(talker, RECIPE, out, size="1GB")).values()) == {8}


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_tables_are_packed_for_a_reader_that_takes_them_and_the_advice_says_so(tmp_path, out, is_tied):
    source = tiny.save(tmp_path / "source", vocab_size=4096, tie_word_embeddings=is_tied)
    with pytest.raises(lowbit.InputError) as refusal:
        lowbit.compress(source, RECIPE, out, size=1000)
    dense, packed = re.search(r"--size (\S+) leaves.*--for vllm, [^,]*, (\S+)", str(refusal.value)).groups()
    report = lowbit.compress(source, RECIPE, out, size=packed, reader="vllm", max_kl="none")
    assert {"model.embed_tokens", "lm_head"} <= widths(report).keys()
    assert folder_size(out) <= float(packed[:-2]) * 1e6 < 0.7 * float(dense[:-2]) * 1e6
    if not is_tied:
        report = lowbit.compress(source, RECIPE, out, size="0.9MB", reader="transformers", overwrite=True)
        assert "lm_head" in widths(report) and "model.embed_tokens" not in widths(report)
        assert tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(tiny.load(source))) < 0.2
