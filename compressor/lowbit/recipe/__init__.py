"""Recipes: YAML in, a typed and frozen description of the job out."""

from lowbit.recipe.load import RecipeSource, bundled_recipes, dump_recipe, load_recipe, short_name
from lowbit.recipe.schema import Calibration, Override, Quantize, Recipe, matcher

__all__ = [
    "Calibration",
    "Override",
    "Quantize",
    "Recipe",
    "RecipeSource",
    "bundled_recipes",
    "dump_recipe",
    "load_recipe",
    "matcher",
    "short_name",
]
