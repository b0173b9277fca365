"""What a recipe may say, and the defaults for what it leaves out."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    GetPydanticSchema,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import core_schema

from lowbit.methods import PRUNERS, QUANTIZERS
from lowbit.quant.ggml import GGML_GRIDS
from lowbit.quant.grid import CHANNEL, GRIDS, TENSOR, Block, Grid, TernaryGrid
from lowbit.quant.trellis import TrellisGrid
from lowbit.recipe.patterns import MOST_PATTERNS, is_plain_name, matcher
from lowbit.reporting.wording import suggestion


class _Size(ByteSize):
    byte_string_pattern = rf"{ByteSize.byte_string_pattern}\s*$"  # pydantic's own would read 2,5GB as 2 bytes
    byte_string_re = re.compile(byte_string_pattern)
    byte_sizes = ByteSize.byte_sizes | {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def byte_size(size: object) -> int:
    """Bytes, from a number or from text such as `500MB` or `2 GiB`."""
    try:
        return int(TypeAdapter[int](Annotated[_Size, Field(gt=0, lt=2**63)]).validate_python(str(size)))
    except (ValueError, OverflowError):
        raise ValueError(f"'{size}' is no size. Write it like 2GB or 500MB.") from None


def token_count(count: object) -> int:
    """Tokens, from a number or from text such as `32k`, which is 32,768."""
    if not (found := re.fullmatch(r"([1-9][0-9]{0,8}) ?([km]?)", str(count).strip().lower())):
        raise ValueError(f"'{count}' is no number of tokens. Write it like 32k or 4096.")
    return int(found[1]) * {"": 1, "k": 2**10, "m": 2**20}[found[2]]


TYPES: dict[str, type[Grid]] = {**GRIDS, **GGML_GRIDS, TrellisGrid.type: TrellisGrid}


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _group_size(value: Any) -> Any:
    if (word := str(value).lower()) in ("auto", "channel", "tensor"):
        return word
    if number := re.fullmatch(r"\+?([1-9][0-9]{0,8})(\.0*)?", word):
        return int(number[1])
    if block := re.fullmatch(r"\W*([1-9][0-9]{0,3})\s*[x*,\u00d7]\s*([1-9][0-9]{0,3})\W*", word):
        return f"{block[1]}x{block[2]}"
    raise ValueError(f"use auto, channel, tensor, a block such as 128x128 or a positive number, not '{value}'.")


def _symmetric(value: Any) -> Any:
    try:
        return "auto" if _lower(value) == "auto" else TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError(f"use true, false or auto, not '{value}'.") from None


def _activation_type(value: Any) -> Any:
    return "int" if _lower(value) == "int8" else _lower(value)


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


BlockShape = Annotated[str, Field(pattern=r"^\d+x\d+$")]  # rows x columns
Word = BeforeValidator(_lower)
Patterns = Annotated[
    tuple[Annotated[str, Field(max_length=1000), AfterValidator(_pattern)], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


_TERNARY = {"type": "int", "bits": 2, "group_size": "tensor", "symmetric": True, "activations": "token"}
_TERNARY_IN_GROUPS = {"type": "int", "bits": 2, "symmetric": True, "activations": "none"}
_CALIBRATED = ("imatrix", "gptq", "auto")


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _blank_means_default(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}


class Quantize(Section):
    method: Annotated[str, _one_of([*QUANTIZERS, "auto"]), Word] = "rtn"
    type: Annotated[str, _one_of(TYPES), Word] = "int"
    bits: Annotated[int, Field(ge=1, le=8)] | None = None
    group_size: Annotated[int | Literal["auto", "channel", "tensor"] | BlockShape, BeforeValidator(_group_size)] = (
        "auto"
    )
    symmetric: Annotated[bool | Literal["auto"], BeforeValidator(_symmetric)] = True
    clip: bool | None = None
    activations: Annotated[Literal["none", "token", "tensor", "group"], Word] = "none"
    activation_type: Annotated[Literal["int", "fp8"], BeforeValidator(_activation_type)] | None = None

    @property
    def block(self) -> Block | None:
        """What `group_size` stands for, unless it is `auto`."""
        if isinstance(self.group_size, int):
            return Block(1, self.group_size)
        rows, is_block, columns = self.group_size.partition("x")
        return Block(int(rows), int(columns)) if is_block else {"channel": CHANNEL, "tensor": TENSOR}.get(rows)

    @property
    def clips(self) -> bool:
        """Whether scales are searched. By default they are for imatrix and GPTQ, and for some types."""
        is_usual = self.method in ("imatrix", "gptq") or TYPES[self.type].clips_by_default
        return is_usual if self.clip is None else self.clip

    @property
    def is_absmean(self) -> bool:
        """BitNet b1.58's scheme: one scale a matrix, and 8-bit activations. Ternary in groups has neither."""
        return self.method == "ternary" and not isinstance(self.group_size, int)

    @property
    def takes_budget(self) -> bool:
        """Whether a budget can choose the bits: the weights are integers, and the activations are not rounded."""
        grid = TYPES[self.type]
        is_integer = self.type in ("int", "trellis") or (bool(grid.types_by_bits) and not issubclass(grid, TernaryGrid))
        return is_integer and self.method != "ternary" and self.activations == "none"

    @property
    def _fixed_by_ternary(self) -> Mapping[str, object]:
        return _TERNARY if self.is_absmean else _TERNARY_IN_GROUPS

    def over(self, base: "Quantize | None") -> "Quantize":
        """The keys stated here, and `base`'s for the rest."""
        stated = self.model_dump(exclude_unset=True)
        if base is None or (stated.get("method", base.method) == "ternary") != (base.method == "ternary"):
            return self  # ternary shares no setting with the other methods
        old = TYPES[base.type]
        if old.types_by_bits and stated.get("bits", base.resolved().bits) != base.resolved().bits:
            stated.setdefault("type", old.types_by_bits.get(stated["bits"], "int"))
        new = TYPES[stated.get("type", base.type)]
        if new.fixed_group != old.fixed_group or (new is not old and (new.types_by_bits or old.types_by_bits)):
            base = Quantize(method=base.method, clip=base.clip)  # such a type fixes the other keys
        return base.model_copy(update=stated)

    def resolved(self) -> "Quantize":
        """With the defaults that depend on other keys. `group_size: auto` may remain: it needs the model."""
        if self.method == "ternary":
            return self.model_copy(update=self._fixed_by_ternary)
        grid, rounds_inputs = TYPES[self.type], self.activations != "none"
        bits = self.bits or (8 if rounds_inputs and not grid.is_float else grid.default_bits)
        group_size = self.group_size
        if group_size == "auto" and grid.fixed_group:
            group_size = grid.fixed_group
        elif group_size == "auto" and grid.is_float:
            group_size = "128x128" if self.activations == "group" else "channel"
        elif group_size == "auto" and rounds_inputs and bits == 8:
            group_size = "channel"
        symmetric = self.symmetric if grid.takes_zero_points and not rounds_inputs else bool(self.symmetric)
        symmetric = False if grid.real_zeros else symmetric
        return self.model_copy(update={"bits": bits, "group_size": group_size, "symmetric": symmetric})

    def with_group(self, size: int) -> "Quantize":
        """With `size` in place of `group_size: auto`."""
        return self.model_copy(update={"group_size": size}) if self.group_size == "auto" else self

    def conflict(self) -> str | None:
        """Why no standard format holds this combination of keys, if none does."""
        if self.method == "ternary":
            stated = self.model_dump(exclude_unset=True, exclude={"method"})
            fixed = {"group_size": self.group_size, **self._fixed_by_ternary}
            clashing = [key for key, value in stated.items() if value not in (fixed.get(key), "auto")]
            return f"'method: ternary' fixes {clashing[0]}. Remove that key." if clashing else None
        full, grid = self.resolved(), TYPES[self.type]
        if full.bits not in grid.allowed_bits:
            return f"'type: {full.type}' cannot have {full.bits} bits. Set bits: {grid.default_bits}."
        if not full.symmetric and not grid.takes_zero_points:
            return f"'type: {full.type}' has no zero points. Set symmetric: true."
        return full._group_conflict() or full._activation_conflict()

    def _group_conflict(self) -> str | None:
        grid, block, kind = TYPES[self.type], self.block, f"'type: {self.type}'"
        if grid.fixed_group and self.group_size != grid.fixed_group:
            return f"{kind} cannot have groups of {self.group_size}. Set group_size: {grid.fixed_group}."
        if self.type == "fp8" and isinstance(self.group_size, int):
            return f"{kind} cannot have groups of {self.group_size}. Set group_size: channel or 128x128."
        if block and "x" in str(self.group_size) and (self.type != "fp8" or block.columns not in (32, 64, 128, 256)):
            return f"{kind} cannot have blocks of {self.group_size}. Use type: fp8 and group_size: 128x128."
        if block == TENSOR and not grid.is_float and (self.activations == "none" or self.bits != 8):
            return "vLLM cannot load integer weights with one scale a tensor. Use group_size: channel."
        return None

    def _activation_conflict(self) -> str | None:
        what, is_float = f"'activations: {self.activations}'", TYPES[self.type].is_float
        has_groups = self.block not in (CHANNEL, TENSOR)
        is_w4a8 = not is_float and self.bits == 4 and self.activations == "token"
        if self.activation_type and not is_w4a8 and (self.activations == "none" or self.activation_type != self.type):
            return "'activation_type' is for 4-bit integer weights with 'activations: token'. Remove it."
        if self.activations == "none":
            return None
        if not self.symmetric:
            return f"{what} has no zero points. Set symmetric: true."
        if is_float and has_groups != (self.activations == "group"):
            return f"{what} does not go with groups of {self.group_size}. Use {'group' if has_groups else 'token'}."
        if not is_float and self.activations == "group":
            return f"{what} needs FP8 in blocks, NVFP4 or an MX type. Use activations: token."
        if not is_float and not is_w4a8 and self.bits != 8:
            return f"{what} needs 8-bit weights, or 4-bit ones by token, not {self.bits}. Set bits: 8."
        if not is_float and not is_w4a8 and has_groups:
            return f"{what} has no groups at 8 bits. Set group_size: channel."
        return None


class Prune(Section):
    method: Annotated[str, _one_of(PRUNERS), Word] = "sparsegpt"
    pattern: Annotated[Literal["2:4"], BeforeValidator(_two_of_four)] = "2:4"
    refine: Annotated[int, Field(ge=0, le=1000)] = 0


class Calibration(Section):
    samples: Annotated[int, Field(ge=1, le=100_000)] = 128
    length: Annotated[int, Field(ge=4, le=1_000_000)] = 512
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    own: Annotated[float, Field(ge=0, lt=1)] = 0.75  # the share of the text that the source writes, beside a data set
    text: str | None = None
    subset: str | None = None
    split: str | None = None
    column: str | None = None


class Budget(Section):
    size: Annotated[int, BeforeValidator(byte_size)] | None = None
    bits: Annotated[float, Field(gt=0, le=8)] | None = None
    kl: Annotated[float, Field(gt=0, le=100)] | None = None
    memory: Annotated[int, BeforeValidator(byte_size)] | None = None  # for the weights, the cache and the reader
    context: Annotated[int, BeforeValidator(token_count)] | None = None  # tokens in that cache
    choices: Annotated[tuple[Annotated[int, Field(ge=1, le=8)], ...], Field(min_length=1)] = tuple(range(2, 9))

    @property
    def widths(self) -> list[int]:
        return sorted(set(self.choices))

    @model_validator(mode="after")
    def _has_one_limit(self) -> Self:
        if self.context and not self.memory:
            raise ValueError("a context belongs to the memory to fit in. Add --fit, or leave it out.")
        if sum(limit is not None for limit in (self.size, self.bits, self.memory, self.kl)) != 1:
            raise ValueError("give either a size, such as 4.5GB, or mean bits, or the memory to fit in, or a KL.")
        return self


class Distill(Section):
    steps: Annotated[int, Field(ge=1, le=100_000)] = 512
    batch: Annotated[int, Field(ge=1, le=1024)] = 8
    rate: Annotated[float, Field(gt=0, le=1000)] = 1  # multiplies the learning rates
    train: Annotated[Literal["auto", "scales", "all"], Word] = "auto"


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
    shared: Quantize | None = None  # in a mixture of experts, for the blocks' layers that every token passes through
    overrides: tuple[Override, ...] = ()
    embeddings: Quantize | None = None
    head: Quantize | None = None
    towers: Quantize | None = None
    kv_cache: Annotated[Literal["fp8"], Word] | None = None
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], Word] | None = None  # of what stays dense
    budget: Budget | None = None
    distill: Distill | None = None
    calibration: Calibration | None = None

    @property
    def sections(self) -> dict[str, Quantize]:
        """The settings of `embeddings`, `head` and `towers`, where the recipe has them."""
        stated = {"embeddings": self.embeddings, "head": self.head, "towers": self.towers}
        return {key: self._with_inherited_method(q) if key != "towers" else q for key, q in stated.items() if q}

    def _with_inherited_method(self, table: Quantize) -> Quantize:
        """The embedding or the head takes the layers' method, if it states none and theirs is calibrated."""
        if "method" in table.model_fields_set or not self.quantize or self.quantize.method not in _CALIBRATED:
            return table
        return table.model_copy(update={"method": self.quantize.method})

    @property
    def quantizers(self) -> dict[str, Quantize]:
        """Every set of quantization settings, by its key. An override's includes what it inherits."""
        overrides = {f"overrides[{i}].quantize": o.quantize.over(self.quantize) for i, o in enumerate(self.overrides)}
        main = {"quantize": self.quantize, "shared": self.shared and self.shared.over(self.quantize)}
        return {key: settings for key, settings in main.items() if settings} | overrides | self.sections

    @property
    def is_ternary(self) -> bool:
        return any(settings.is_absmean for settings in self.quantizers.values())

    def map_quantizers(self, change: Callable[[Quantize], Quantize]) -> Self:
        overrides = (o.model_copy(update={"quantize": change(o.quantize.over(self.quantize))}) for o in self.overrides)
        update = {"quantize": self.quantize and change(self.quantize), "overrides": tuple(overrides)}
        update["shared"] = self.shared and change(self.shared.over(self.quantize))
        return self.model_copy(update=update | {key: change(settings) for key, settings in self.sections.items()})

    def with_methods(self, has_text: bool) -> Self:
        """With `method: auto` decided. `has_text` says that the command gives calibration text."""
        method = "gptq" if has_text or (self.calibration and self.calibration.text) else "rtn"
        return self.map_quantizers(lambda q: q.model_copy(update={"method": method}) if q.method == "auto" else q)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if not (self.prune or self.quantize or self.overrides or self.sections):
            raise ValueError("it compresses nothing. Add a section such as 'quantize: {bits: 4}'.")
        patterns = (*self.targets, *self.ignore, *(pattern for o in self.overrides for pattern in o.match))
        if sum(not is_plain_name(pattern) for pattern in patterns) > MOST_PATTERNS:
            raise ValueError(f"it has more patterns than the limit of {MOST_PATTERNS:,}. Use fewer and wider ones.")
        if self.equalize and not (self.quantize or self.overrides):
            raise ValueError("'equalize' prepares weights for rounding. Add a 'quantize' section, or remove it.")
        for key, section in self.quantizers.items():
            if conflict := section.conflict():
                raise ValueError(f"{key}: {conflict}")
            if self.prune and section.method == "ternary":
                raise ValueError(f"{key}: ternary weights cannot be pruned as well. Remove 'prune'.")
        if self.budget and not (self.quantize and self.quantize.takes_budget):
            raise ValueError(
                "a budget chooses among widths of integer weights, with no 'activations'. Use rtn4-hq or gptq4."
            )
        if self.budget and self.quantize and self.budget.widths[0] == 1 and self.quantize.type != "trellis":
            raise ValueError("budget.choices: only 'type: trellis' has 1 bit. Use 2 to 8.")
        for key, section in self.sections.items():
            calibrated = section.activations == "tensor" or (section.type, section.activations) == ("nvfp4", "group")
            if section.method not in ("rtn", *_CALIBRATED) or calibrated:
                raise ValueError(f"{key}: use the method rtn, imatrix or gptq, and no calibrated activation scales.")
        return self


_SECTIONS: dict[str, type[Section]] = {
    "": Recipe,
    "quantize": Quantize,
    "prune": Prune,
    "overrides": Override,
    "calibration": Calibration,
    "budget": Budget,
    "distill": Distill,
    **dict.fromkeys(("shared", "embeddings", "head", "towers"), Quantize),
}


def advice_on_key(key: str, parents: list[str]) -> str:
    """What to write in place of a key that the section under `parents` does not have."""
    known = _SECTIONS[parents[-1] if parents else ""].model_fields
    for name, section in _SECTIONS.items():
        if key in section.model_fields:
            return f" It belongs {f'under {name}' if name else 'at the top level'}; check the indentation."
    return suggestion(key, known) or f" The keys here are {', '.join(known)}."
