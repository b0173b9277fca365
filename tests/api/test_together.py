"""The features together in seeded random jobs, and each bundled recipe against the place that it is listed under."""

import pytest

import any_family
import llama_cpp
import lowbit
import random_jobs
import tiny

READERS = {
    "exllamav3, and vLLM with lowbit installed": {"exllamav3", "vLLM with lowbit"},
    "transformers and vLLM": {"transformers", "vLLM"},
    "vLLM at large batches": {"vLLM"},
    "llama.cpp and Ollama": {"llama.cpp"},
    "vLLM with lowbit installed": {"vLLM with lowbit"},
    "a Mac": {"mlx-lm"},
}
REFUSED = {2: "one scheme to all experts", 9: "matches no module", 13: "matches no module", 18: "5.5 bits"}  # by seed


@pytest.mark.parametrize("seed", [*range(20), 1006, 1009, 1014])
def test_a_random_job_is_refused_early_or_loads_rightly(seed, tmp_path):
    refusal = random_jobs.run(random_jobs.random_job(seed), tmp_path)
    assert REFUSED[seed] in str(refusal) if seed in REFUSED else refusal is None
    assert (tmp_path / "output").exists() == (refusal is None)


@pytest.mark.parametrize(
    ("bits", "name", "damage"),
    [
        (3, "lm_head.weight", lambda weight: weight.zero_()),
        (3, "lm_head.weight", lambda weight: weight.copy_(weight.roll(1, 0))),
        (4, f"{tiny.DOWN_PROJ}.weight", lambda weight: weight.mul_(8)),
        (5, f"{tiny.DOWN_PROJ}.weight", lambda weight: weight.zero_()),
    ],
    ids=["zero logits", "shifted logits", "wrong scales", "a lost layer"],
)
def test_a_broken_model_does_not_pass_for_its_source(tmp_path, out, bits, name, damage):
    source = any_family.save(tmp_path / "source", "llama")
    schemes = lowbit.compress(source, {"quantize": {"bits": bits}}, out, device="cpu", max_kl="none").schemes
    lowbit.decompress(out, tmp_path / "dense", device="cpu")
    model = any_family.stock("llama", tmp_path / "dense")
    any_family.assert_follows_source(any_family.logits(model), "llama", source, schemes)
    damage(model.get_parameter(name).data)
    with pytest.raises(AssertionError):
        any_family.assert_follows_source(any_family.logits(model), "llama", source, schemes)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4, "max_position_embeddings": 512}
    return llama_cpp.save(tmp_path_factory.mktemp("wide") / "model", **sizes)


@pytest.mark.parametrize("recipe", lowbit.recipes().recipes, ids=lambda recipe: recipe.name)
def test_a_bundled_recipe_runs_where_it_is_listed(recipe, wide, out):
    report = lowbit.compress(wide, recipe.name, out, dry_run=True)
    assert READERS[recipe.runs_in] <= {reader.name for reader in report.readers if reader.loads}
