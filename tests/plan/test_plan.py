import pickle

import pytest

import tiny
from lowbit.checkpoint.folder import open_checkpoint
from lowbit.plan import make_plan
from lowbit.plan.source import Measurements
from lowbit.recipe.bundled import bundled_recipes
from lowbit.recipe.load import load_recipe
from lowbit.sources import open_model
from lowbit.targets import DEFAULT, settled, target_for
from tiny import DOWN_PROJ


@pytest.mark.parametrize("name", bundled_recipes())
def test_a_plan_is_plain_data_and_is_made_without_reading_weights(tmp_path, name):
    source = tiny.save(tmp_path, hidden_size=128, intermediate_size=256, num_key_value_heads=4)
    model = open_model(open_checkpoint(source))
    (source / "model.safetensors").unlink()
    recipe = settled(load_recipe(name)[1], has_text=False)
    plan = make_plan(target_for(recipe), model, model.survey(), recipe, Measurements())
    assert pickle.loads(pickle.dumps(plan)) == plan
    assert DOWN_PROJ in repr(plan) and " at 0x" not in repr(plan) and str(source) not in repr(plan)


def test_a_plan_follows_the_measurements(llama):
    model = open_model(open_checkpoint(llama))
    plan = make_plan(
        DEFAULT, model, model.survey(), load_recipe("sparse24")[1], Measurements(sparse=frozenset([DOWN_PROJ]))
    )
    assert [name for name in plan.methods if plan.methods[name].prune != "sparsegpt"] == [DOWN_PROJ]
