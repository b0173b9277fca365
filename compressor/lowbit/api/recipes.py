"""`lowbit.recipes`."""

from lowbit.errors import InputError
from lowbit.recipe.bundled import bundled_recipes, short_name
from lowbit.reporting.reports import BundledRecipe, RecipesReport
from lowbit.reporting.wording import suggestion


def recipes(name: str | None = None) -> RecipesReport:
    """The bundled recipes, or the one with this name."""
    paths = bundled_recipes()
    if name is not None and short_name(name) not in paths:
        raise InputError(f"No bundled recipe is named '{name}'.{suggestion(name, paths)} Use {', '.join(paths)}.")
    texts = {n: path.read_text("utf-8") for n, path in paths.items() if name is None or n == short_name(name)}
    return RecipesReport(
        recipes=[BundledRecipe(name=n, description=t.partition("\n")[0].lstrip("# "), text=t) for n, t in texts.items()]
    )
