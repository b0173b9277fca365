"""`--for` with no recipe."""

import pytest
import torch

import llama_cpp
import lowbit
import media_models
import tiny
from lowbit.api.common import open_output
from lowbit.job import choice
from lowbit.targets import PROGRAMS, TARGETS


def test_with_no_recipe_and_no_reader_the_job_is_rtn4_hq(cli, llama, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "rtn4-hq, since" in cli("compress", llama).out
    assert lowbit.compress(llama, "rtn4-hq", out).chosen_recipe is None
    assert tiny.contents(out) == tiny.contents(tmp_path / "llama-rtn4-hq")


@pytest.mark.parametrize("program", PROGRAMS)
def test_each_program_gets_an_output_that_it_loads(tmp_path, out, program):
    source = llama_cpp.save(tmp_path / "source", hidden_size=128, intermediate_size=128)
    report = lowbit.compress(source, None, out, reader=program, device="cpu", dry_run=True)
    assert any(reader.loads and reader.name in PROGRAMS[program] for reader in report.readers)


def test_every_suited_recipe_is_bundled():
    named = {name for target in TARGETS for name in (target.safe_recipe, *target.suited_recipes.values())}
    assert named <= {recipe.name for recipe in lowbit.recipes().recipes}


@pytest.mark.parametrize(
    ("kind", "has_data", "gpu_bytes", "expected"),
    [
        ("llama", False, 0, "rtn4-hq"),
        ("llama", True, 0, "gptq4"),
        ("llama", False, 10**6, "gptq4"),
        ("llama", False, 10**9, "best4"),
        ("bert", False, 10**9, "rtn4-hq"),
        ("bert", True, 10**9, "gptq4"),
        ("bitnet", True, 10**9, "ternary-vllm"),
    ],
)
def test_the_choice_follows_the_model_the_data_and_the_gpu(tmp_path, monkeypatch, kind, has_data, gpu_bytes, expected):
    model = open_output(tiny.save(tmp_path, kind, **tiny.FAMILIES.get(kind, {})))[0]
    monkeypatch.setattr(choice, "_gpu_memory", lambda device: gpu_bytes)
    device = torch.device("cuda" if gpu_bytes else "cpu")
    assert choice.choose_recipe(choice.target_of_program("vllm"), model, has_data, device).name == expected


@pytest.mark.parametrize("program", [None, "transformers"])
def test_a_model_of_speech_gets_4_bits_only_with_data(tmp_path, program):
    model, target = open_output(media_models.save_whisper(tmp_path))[0], program and choice.target_of_program(program)
    chosen = [choice.choose_recipe(target, model, has_data, torch.device("cpu")).name for has_data in (False, True)]
    assert chosen == ["rtn8", "gptq4"]


def test_a_model_that_the_reader_does_not_know_is_refused(cli, tmp_path, out):
    result = cli("compress", tiny.save_family(tmp_path / "opt", "opt"), "--for", "ollama", "-o", out)
    assert result.status == 2 and not out.exists()
    assert "Use vllm, transformers" in cli("compress", tmp_path / "opt", "--for", "excel").err
