"""The features together in seeded random jobs, and each bundled recipe against the place that it is listed under."""

import pytest

import llama_cpp
import lowbit
import random_jobs

READERS = {
    "transformers and vLLM": {"transformers", "vLLM"},
    "vLLM at large batches": {"vLLM"},
    "llama.cpp and Ollama": {"llama.cpp"},
    "vLLM with lowbit installed": {"vLLM with lowbit"},
}


@pytest.mark.parametrize("seed", range(20))
def test_a_random_job_is_refused_early_or_loads_rightly(seed, tmp_path):
    refusal = random_jobs.run(random_jobs.random_job(seed), tmp_path)
    assert (tmp_path / "output").exists() == (refusal is None)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4, "max_position_embeddings": 512}
    return llama_cpp.save(tmp_path_factory.mktemp("wide") / "model", **sizes)


@pytest.mark.parametrize("recipe", lowbit.recipes().recipes, ids=lambda recipe: recipe.name)
def test_a_bundled_recipe_runs_where_it_is_listed(recipe, wide, out):
    report = lowbit.compress(wide, recipe.name, out, dry_run=True)
    assert READERS[recipe.runs_in] <= {reader.name for reader in report.readers if reader.loads}
