"""`lowbit.recipes`."""

from pathlib import Path

from lowbit.errors import InputError
from lowbit.recipe.bundled import GROUPS, bundled_recipes, short_name
from lowbit.reporting.reports import BundledRecipe, RecipesReport
from lowbit.reporting.wording import suggestion


def recipes(name: str | None = None) -> RecipesReport:
    """The bundled recipes, or the one with this name."""
    paths = bundled_recipes()
    if name is not None and short_name(name) not in paths:
        raise InputError(f"No bundled recipe is named '{name}'.{suggestion(name, paths)} Use {', '.join(paths)}.")
    return RecipesReport(recipes=[_described(paths[n]) for n in (paths if name is None else [short_name(name)])])


def _described(path: Path) -> BundledRecipe:
    text = path.read_text("utf-8")
    runs_in = next(place for place, names in GROUPS.items() if path.stem in names)
    return BundledRecipe(name=path.stem, description=text.partition("\n")[0].lstrip("# "), text=text, runs_in=runs_in)
