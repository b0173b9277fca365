"""The recipes that come with lowbit. Listing them imports no torch."""

from pathlib import Path


def bundled_recipes() -> dict[str, Path]:
    here = Path(__file__).parent
    in_wheel = here / "builtin"
    folder = in_wheel if in_wheel.is_dir() else here.parents[2] / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"), key=lambda path: path.stem)}


def short_name(name: str) -> str:
    return name.lower().removesuffix(".yaml").removesuffix(".yml")
