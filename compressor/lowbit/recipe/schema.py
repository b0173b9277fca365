"""What a recipe may say, and the defaults for what it leaves out."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import core_schema

from lowbit.methods import PRUNERS, QUANTIZERS
from lowbit.quant.grid import GRIDS
from lowbit.recipe.patterns import MOST_PATTERNS, is_plain_name, matcher
from lowbit.reporting.wording import suggestion


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _group_size(value: Any) -> Any:
    if (word := str(value).lower()) in ("auto", "channel", "tensor"):
        return word
    if number := re.fullmatch(r"\+?([1-9][0-9]{0,8})(\.0*)?", word):
        return int(number[1])
    raise ValueError(f"use auto, channel, tensor or a positive number, not '{value}'.")


def _symmetric(value: Any) -> Any:
    try:
        return "auto" if _lower(value) == "auto" else TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError(f"use true, false or auto, not '{value}'.") from None


def _two_of_four(value: Any) -> Any:
    """A YAML 1.1 tool that rewrites a recipe reads an unquoted 2:4 in base 60, and saves 124."""
    return "2:4" if str(value).replace(" ", "") in ("2:4", "124", "2:04") else value


def _pattern(pattern: str) -> str:
    try:
        matcher(pattern)
    except re.error as error:
        raise ValueError(f"'{pattern}' is no regular expression ({error}). Correct it.") from error
    return pattern


def _one_of(names: Iterable[str]) -> GetPydanticSchema:
    return GetPydanticSchema(lambda *_: core_schema.literal_schema(list(names)))


Word = BeforeValidator(_lower)
Patterns = Annotated[
    tuple[Annotated[str, Field(max_length=1000), AfterValidator(_pattern)], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


_TERNARY = {"type": "int", "bits": 2, "group_size": "tensor", "symmetric": True, "activations": "token"}


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _blank_means_default(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}


class Quantize(Section):
    method: Annotated[str, _one_of(QUANTIZERS), Word] = "rtn"
    type: Annotated[str, _one_of(GRIDS), Word] = "int"
    bits: Annotated[int, Field(ge=2, le=8)] | None = None
    group_size: Annotated[int | Literal["auto", "channel", "tensor"], BeforeValidator(_group_size)] = "auto"
    symmetric: Annotated[bool | Literal["auto"], BeforeValidator(_symmetric)] = True
    clip: bool | None = None
    activations: Annotated[Literal["none", "token", "tensor"], Word] = "none"

    def over(self, base: "Quantize | None") -> "Quantize":
        """The keys stated here, and `base`'s for the rest."""
        stated = self.model_dump(exclude_unset=True)
        if base is None or (stated.get("method", base.method) == "ternary") != (base.method == "ternary"):
            return self  # ternary shares no setting with the other methods
        return base.model_copy(update=stated)

    def resolved(self) -> "Quantize":
        """With the defaults that depend on other keys. `group_size: auto` may remain: it needs the model."""
        if self.method == "ternary":
            return self.model_copy(update=_TERNARY)
        grid, is_w8a8 = GRIDS[self.type], self.activations != "none"
        group_size: int | str = self.group_size
        if group_size == "auto":
            group_size = "channel" if is_w8a8 else grid.fixed_group or "auto"
        symmetric = self.symmetric if grid.takes_zero_points and not is_w8a8 else bool(self.symmetric)
        bits = self.bits or (8 if is_w8a8 else grid.default_bits)
        return self.model_copy(update={"bits": bits, "group_size": group_size, "symmetric": symmetric})

    def conflict(self) -> str | None:
        """Why no standard format holds this combination of keys, if none does."""
        if self.method == "ternary":
            stated = self.model_dump(exclude_unset=True, exclude={"method"})
            clashing = [key for key, value in stated.items() if value not in (_TERNARY.get(key), "auto")]
            return f"'method: ternary' fixes {clashing[0]}. Remove that key." if clashing else None
        full, grid = self.resolved(), GRIDS[self.type]
        if full.bits not in grid.widths:
            return f"'type: {full.type}' cannot have {full.bits} bits. Set bits: {grid.default_bits}."
        if not full.symmetric and not grid.takes_zero_points:
            return f"'type: {full.type}' has no zero points. Set symmetric: true."
        if grid.fixed_group and full.group_size not in (grid.fixed_group, "tensor"):
            return f"'type: {full.type}' cannot have groups of {full.group_size}. Set group_size: {grid.fixed_group}."
        if full.activations != "none":
            what = f"'activations: {full.activations}'"
            if full.bits != 8:
                return f"{what} needs 8-bit weights, not {full.bits}. Set bits: 8."
            if not full.symmetric:
                return f"{what} has no zero points. Set symmetric: true."
            if isinstance(full.group_size, int):
                return f"{what} has no groups. Set group_size: channel."
        elif full.group_size == "tensor" and not grid.is_float:
            return "vLLM cannot load integer weights with one scale a tensor. Use group_size: channel."
        return None


class Prune(Section):
    method: Annotated[str, _one_of(PRUNERS), Word] = "sparsegpt"
    pattern: Annotated[Literal["2:4"], BeforeValidator(_two_of_four)] = "2:4"
    refine: Annotated[int, Field(ge=0, le=1000)] = 0


class Calibration(Section):
    samples: Annotated[int, Field(ge=1, le=100_000)] = 128
    length: Annotated[int, Field(ge=4, le=1_000_000)] = 512
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    text: str | None = None
    subset: str | None = None
    split: str | None = None
    column: str | None = None


class Override(Section):
    match: Annotated[Patterns, Field(min_length=1)]
    quantize: Quantize


class Recipe(Section):
    prune: Prune | None = None
    quantize: Quantize | None = None
    equalize: bool = False
    format: Annotated[str, Word] = "auto"
    targets: Patterns = ()
    ignore: Patterns = ()
    overrides: tuple[Override, ...] = ()
    calibration: Calibration | None = None

    @property
    def is_ternary(self) -> bool:
        sections = (self.quantize, *(override.quantize for override in self.overrides))
        return any(section and section.method == "ternary" for section in sections)

    @property
    def ternary_by_row(self) -> bool:
        """Whether the format repeats a ternary matrix's scale for each row."""
        return self.format in ("pack-quantized", "bitblas")

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if not (self.prune or self.quantize or self.overrides):
            raise ValueError("it compresses nothing. Add a section such as 'quantize: {bits: 4}'.")
        patterns = (*self.targets, *self.ignore, *(pattern for o in self.overrides for pattern in o.match))
        if sum(not is_plain_name(pattern) for pattern in patterns) > MOST_PATTERNS:
            raise ValueError(f"it has more patterns than the limit of {MOST_PATTERNS:,}. Use fewer and wider ones.")
        if self.equalize and not (self.quantize or self.overrides):
            raise ValueError("'equalize' prepares weights for rounding. Add a 'quantize' section, or remove it.")
        sections = {f"overrides[{i}].quantize": o.quantize.over(self.quantize) for i, o in enumerate(self.overrides)}
        for key, section in ({"quantize": self.quantize} | sections).items():
            if section and (conflict := section.conflict()):
                raise ValueError(f"{key}: {conflict}")
            if section and self.prune and section.method == "ternary":
                raise ValueError(f"{key}: ternary weights cannot be pruned as well. Remove 'prune'.")
        return self


_SECTIONS: dict[str, type[Section]] = {
    "": Recipe,
    "quantize": Quantize,
    "prune": Prune,
    "overrides": Override,
    "calibration": Calibration,
}


def advice_on_key(key: str, parents: list[str]) -> str:
    """What to write in place of a key that the section under `parents` does not have."""
    known = _SECTIONS[parents[-1] if parents else ""].model_fields
    for name, section in _SECTIONS.items():
        if key in section.model_fields:
            return f" It belongs {f'under {name}' if name else 'at the top level'}; check the indentation."
    return suggestion(key, known) or f" The keys here are {', '.join(known)}."
