"""Translate an llm-compressor recipe into the lowbit recipe that writes the same schemes on the same layers."""

import glob
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from lowbit.errors import InputError
from lowbit.recipe.patterns import matcher
from lowbit.recipe.schema import Patterns, Recipe
from lowbit.reporting.wording import suggestion

Keys = dict[str, Any]  # of a `quantize` section

# A word in an unsupported modifier's name -> the lowbit recipe to suggest.
_NEAREST = {
    "awq": "rtn4-hq, whose 'equalize' also rescales the columns",
    "smoothquant": "w8a8-int8",
    "equalization": "w8a8-int8",
    "sparse": "sparse24",
    "pruning": "sparse24",
    "": "gptq4",
}
_STAGE = re.compile(r".*_stage(_\d+)?")  # llm-compressor numbers the stages of merged recipes
_FORMAT = r"^((nvfp4-|mxfp4-)?pack|int|float|naive|mxfp8)-quantized$"
_W8A8 = {"bits": 8, "group_size": "channel", "activations": "token"}
_PRESETS: dict[str, Keys] = {
    **{f"W{bits}A16": {"bits": bits, "group_size": 128} for bits in range(2, 9)},
    "W4A16_ASYM": {"bits": 4, "group_size": 128, "symmetric": False},
    "W8A8": _W8A8,
    "INT8": _W8A8,
    "W4A8": {"bits": 4, "group_size": 128, "activations": "token"},
    "W4AFP8": {"bits": 4, "group_size": 128, "activations": "token", "activation_type": "fp8"},
    "FP8": {"type": "fp8", "bits": 8, "group_size": "tensor", "activations": "tensor"},
    "FP8_DYNAMIC": {"type": "fp8", "bits": 8, "group_size": "channel", "activations": "token"},
    "FP8_BLOCK": {"type": "fp8", "bits": 8, "group_size": "128x128", "activations": "group"},
    **{
        kind.upper() + ending: {"type": kind, "bits": bits, "group_size": group, "activations": activations}
        for kind, bits, group in (("nvfp4", 4, 16), ("mxfp4", 4, 32), ("mxfp8", 8, 32))
        for ending, activations in (("A16", "none"), ("", "group"))
    },
}
_DEFAULTS = {"type": "int", "symmetric": True, "activations": "none"}  # explicit, or overrides would inherit


class TranslatedRecipe(Recipe):
    """A recipe from llm-compressor. As there, a pattern may match nothing; it is dropped once the model is known."""

    notes: Annotated[tuple[str, ...], Field(exclude=True)] = ()  # where the result will differ from llm-compressor's


def _enum_value(value: Any) -> Any:
    """An enum may be saved as a Python tag on a list of its one value."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return value.lower() if isinstance(value, str) else value


EnumValue = BeforeValidator(_enum_value)


class _Section(BaseModel):
    """A mapping in an llm-compressor recipe. `unused` lists keys that are accepted and ignored: they tune its runs."""

    unused: ClassVar[str] = ""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, Mapping) else ():
            if key not in cls.model_fields and key not in cls.unused.split():
                raise _UnknownKey(key, [*cls.model_fields])
        return data


class _UnknownKey(Exception):
    def __init__(self, key: object, known: list[str]) -> None:
        sections: dict[str, type[_Section]] = {
            "a modifier": _Modifier,
            "a group": _Group,
            "a group's weights": _QuantizationArgs,
        }
        section_name = next((name for name, section in sections.items() if key in section.model_fields), None)
        advice = (
            f" It belongs in {section_name}; check the indentation." if section_name else suggestion(str(key), known)
        )
        advice = advice or f" The keys here are {', '.join(known)}."
        super().__init__(f"unknown key '{key!s:.60}' in an llm-compressor recipe.{advice}")


class _QuantizationArgs(_Section):
    unused = "actorder observer_kwargs scale_dtype zp_dtype"
    num_bits: int = 8
    type: Annotated[Literal["int", "float"], EnumValue] = "int"
    symmetric: bool = True
    strategy: Annotated[Literal["tensor", "channel", "group", "block", "token", "tensor_group"] | None, EnumValue] = (
        None
    )
    group_size: int | None = None
    block_structure: tuple[int, int] | str | None = None
    sub_block_structure: None = None
    dynamic: Annotated[bool | Literal["local"] | None, EnumValue] = False
    observer: str | None = None

    @property
    def granularity(self) -> str | int:
        """What shares a scale, as a value of lowbit's `group_size`. A missing strategy follows from the group size."""
        if self.strategy == "block":
            return "x".join(re.findall(r"\d+", str(self.block_structure)))
        if self.strategy in ("tensor", "channel", "token"):
            return self.strategy
        return {None: "tensor", -1: "channel"}.get(self.group_size) or self.group_size or 0

    @property
    def kind(self) -> str:
        if self.type == "int":
            return "int"
        if self.num_bits == 4:
            return "nvfp4" if self.strategy == "tensor_group" else "mxfp4"
        return "mxfp8" if self.granularity == 32 else "fp8"


class _Group(_Section):
    targets: Patterns | None = None
    weights: _QuantizationArgs
    input_activations: _QuantizationArgs | None = None
    output_activations: None = None
    format: Annotated[Annotated[str, Field(pattern=_FORMAT)] | None, EnumValue] = None  # it follows from the scheme


class _Modifier(_Section):
    method: ClassVar[str] = "rtn"
    unused = (
        "bypass_divisibility_checks disable_quantization_observer_epoch end group index input_observer "
        "num_calibration_steps output_observer requires_calibration_data start update"
    )
    targets: Patterns | None = None
    ignore: Patterns | None = None
    scheme: str | dict[str, Patterns] | None = None
    config_groups: dict[str, Any] | None = None
    kv_cache_scheme: _QuantizationArgs | None = None
    weight_observer: str | None = None
    observer: dict[Literal["weights", "input", "output"], str] | None = None


class _GPTQModifier(_Modifier):
    method = "gptq"
    unused = (
        f"{_Modifier.unused} actorder batched_quantization block_size dampening_frac offload_hessians "
        "sequential_targets sequential_update"
    )
    quantize: Annotated[Literal[True, "true"], EnumValue] = True  # in older releases


_MODIFIERS: dict[str, type[_Modifier]] = {"quantizationmodifier": _Modifier, "gptqmodifier": _GPTQModifier}


def is_llm_compressor(data: Any) -> bool:
    keys = (str(key).lower() for key in data) if isinstance(data, Mapping) else ()
    return any(_STAGE.fullmatch(key) or key.endswith("_modifiers") for key in keys)


def translate(data: Mapping[str, Any], where: str) -> dict[str, Any]:
    """The keys of a `TranslatedRecipe`."""
    try:
        return _translate(list(_modifiers(data)), where)
    except _UnknownKey as error:
        raise InputError(f"{where}: {error}") from None


def _translate(found: list[tuple[str, Any]], where: str) -> dict[str, Any]:
    if others := [name for name, _ in found if name not in _MODIFIERS]:
        nearest = next(recipe for word, recipe in _NEAREST.items() if word in others[0])
        rest = " Or remove that modifier, and the others are used." if len(others) < len(found) else ""
        raise InputError(
            f"{where} is an llm-compressor recipe with {others[0]:.60}, and lowbit takes only QuantizationModifier and "
            f"GPTQModifier. The nearest recipe is {nearest}.{rest}"
        )
    try:
        modifiers = [_MODIFIERS[name].model_validate(settings or {}) for name, settings in found]
        if not all(m.scheme or m.config_groups or m.kv_cache_scheme for m in modifiers):
            raise ValueError("a modifier has neither 'scheme' nor 'config_groups'")
        groups = [(targets, keys | {"method": m.method}) for m in modifiers for targets, keys in _groups(m)]
        ignores = {frozenset(m.ignore or ()): m.ignore or () for m in modifiers if m.scheme or m.config_groups}
        if len(ignores) > 1:
            raise ValueError("its modifiers ignore different layers")
        caches = [m.kv_cache_scheme for m in modifiers if m.kv_cache_scheme]
        if any(
            (c.kind, c.num_bits, c.granularity) != ("fp8", 8, "tensor") or c.dynamic or not c.symmetric for c in caches
        ):
            raise ValueError("its kv_cache_scheme is not FP8 with one static scale")
    except ValidationError as error:
        fault = error.errors()[0]
        raise _untranslatable(where, f"{'.'.join(map(str, fault['loc']))} is {fault['input']!r:.60}") from None
    except ValueError as error:
        raise _untranslatable(where, str(error)) from None
    return _recipe(groups, next(iter(ignores.values()), ())) | {"kv_cache": "fp8" if caches else None}


def _untranslatable(where: str, reason: str) -> InputError:
    return InputError(
        f"{where} is an llm-compressor recipe that lowbit cannot follow: {reason}. Start from the nearest of "
        "'lowbit recipes', with 'overrides' for layers that differ."
    )


def _modifiers(section: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        word, is_section = str(key).lower(), isinstance(value, Mapping | None)
        if is_section and _STAGE.fullmatch(word):
            yield from _modifiers(value or {})
        elif is_section and word.endswith("_modifiers"):
            for name, settings in (value or {}).items():
                if not str(name).lower().endswith("modifier"):
                    raise _UnknownKey(name, ["QuantizationModifier", "GPTQModifier"])
                yield str(name).lower(), settings
        elif word != "version" and (word, value) not in (("run_type", "oneshot"), ("args", {}), ("args", None)):
            raise _UnknownKey(key, ["NAME_stage", "NAME_modifiers in a stage"])


def _groups(modifier: _Modifier) -> list[tuple[tuple[str, ...], Keys]]:
    """Each scheme with its targets. A saved recipe may repeat its groups as a preset and targets."""
    targets = modifier.targets or ("Linear",)
    presets = {modifier.scheme: targets} if isinstance(modifier.scheme, str) else modifier.scheme or {}
    stated = [_group(name, value, targets) for name, value in presets.items()]
    groups = [_group(name, value, targets) for name, value in (modifier.config_groups or {}).items()]
    if groups:
        schemes = [
            {key: value for key, value in keys.items() if value is not None and key != "clip"} for _, keys in groups
        ]
        if any(keys not in schemes for _, keys in stated):
            raise ValueError("its 'scheme' is not what its 'config_groups' say")
        if {*targets} - {"Linear", *(target for own, _ in groups for target in own)}:
            raise ValueError("its 'targets' beside 'config_groups' are in none of the groups")
    observer = modifier.weight_observer or (modifier.observer or {}).get("weights")
    return [(own, keys | ({"clip": "mse" in observer or None} if observer else {})) for own, keys in groups or stated]


def _group(name: str, value: Any, targets: tuple[str, ...]) -> tuple[tuple[str, ...], Keys]:
    if isinstance(value, Mapping):
        group = _Group.model_validate(value)
        return group.targets or targets, _DEFAULTS | _quantize_keys(group.weights, group.input_activations)
    if name.upper() not in _PRESETS:
        raise ValueError(f"it has the scheme {name.upper():.40}, which is none of {', '.join(_PRESETS)}")
    return _Modifier(targets=value).targets or (), _DEFAULTS | _PRESETS[name.upper()]


def _quantize_keys(weights: _QuantizationArgs, inputs: _QuantizationArgs | None) -> Keys:
    if weights.strategy in ("tensor", "channel", "block") and (weights.group_size or 0) > 0:
        raise ValueError(f"its weights have a 'group_size', and the strategy {weights.strategy}")
    if weights.block_structure and weights.strategy != "block":
        raise ValueError("its weights have a 'block_structure' without the strategy block")
    keys: Keys = {"type": weights.kind, "bits": weights.num_bits, "group_size": weights.granularity}
    keys |= {"symmetric": weights.symmetric, "clip": "mse" in (weights.observer or "") or None}
    if inputs is None:
        return keys
    granularity = "group" if isinstance(inputs.granularity, int) else inputs.granularity
    is_mixed = (weights.kind, inputs.kind) == ("int", "fp8")
    if not (
        inputs.symmetric
        and (inputs.kind == weights.kind or is_mixed)
        and inputs.num_bits == (4 if inputs.kind.endswith("fp4") else 8)
        and bool(inputs.dynamic) == (granularity != "tensor")
        and (granularity != "group" or str(weights.granularity).rpartition("x")[2] == str(inputs.granularity))
    ):
        how = f"{'dynamic' if inputs.dynamic else 'static'}, {'' if inputs.symmetric else 'a'}symmetric"
        raise ValueError(
            f"it rounds the activations of {weights.kind} weights to {inputs.num_bits}-bit {inputs.type} ({how}, "
            f"by {granularity}), which lowbit does not write"
        )
    return keys | {"activations": granularity, "activation_type": "fp8" if is_mixed else None}


def _recipe(groups: list[tuple[tuple[str, ...], Keys]], ignore: tuple[str, ...]) -> dict[str, Any]:
    """llm-compressor ranks names, then regexes, then classes; the overrides are ordered to match."""
    recipe: dict[str, Any] = {"ignore": [_pattern(name) for name in ignore]}
    by_expression, by_name = [], []
    for targets, keys in groups:
        rounded = keys | {"method": "rtn"}  # calibration reaches neither the embedding nor the head
        if "Linear" in targets:
            recipe["quantize"] = keys
        if "Embedding" in targets or _matches(targets, "model.embed_tokens"):
            recipe["embeddings"] = rounded
        if _matches(targets, "lm_head") and not _matches(ignore, "lm_head"):
            recipe["head"] = rounded
        if expressions := [target for target in targets if target.startswith("re:")]:
            by_expression.append({"match": expressions, "quantize": keys})
        if names := [_pattern(t) for t in targets if not t.startswith("re:") and t not in ("Linear", "Embedding")]:
            by_name.append({"match": names, "quantize": keys})
    if "quantize" in recipe and "head" not in recipe and not _matches(ignore, "lm_head"):
        recipe["notes"] = ["The head stays dense, where llm-compressor would quantize it. Add lm_head to the targets."]
    return recipe | {"overrides": by_expression + by_name}


def _pattern(name: str) -> str:
    return name if name.startswith("re:") else glob.escape(name)


def _matches(patterns: tuple[str, ...], module: str) -> bool:
    return any(matcher(_pattern(pattern))(module) for pattern in patterns)
