"""Rotary position embeddings (RoPE) as GGUF keys, with the ways of scaling them that llama.cpp has."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lowbit.targets.gguf.settings import CONTEXT, FULL, SLIDING, Config, Keys, Setting, head_size, unsupported

_ORIGINAL = "original_max_position_embeddings"
_BASE, _ROTATED, _TYPE, _FACTOR = "rope.freq_base", "rope.dimension_count", "rope.scaling.type", "rope.scaling.factor"
_ORIGINAL_CONTEXT, _GAIN = "rope.scaling.original_context_length", "rope.scaling.attn_factor"
_LOCAL_BASE, _LOG_MULTIPLIER = "rope.freq_base_swa", "rope.scaling.yarn_log_multiplier"
_DIVISORS = "rope_freqs.weight"  # what each frequency is divided by
_LONGROPE = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
ROPE_TENSORS = (_DIVISORS, *_LONGROPE.values())
_UNROTATED = 1e30  # the divisor of a pair that does not rotate
_LLAMA3_BANDS = ((1.0, 4.0), (1.0, 1.0))  # the low_freq_factor and high_freq_factor of Llama 3, and of Llama 4


def rotation(config: Any, layer_type: str = FULL) -> tuple[list[float], float]:
    """transformers' frequencies for a type of layer, and its gain on the rotated queries and keys."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope, is_nested = _parameters(config, layer_type), FULL in config.rope_parameters
    if rope["rope_type"] in ("default", "dynamic"):  # the latter differs only beyond the model's context
        return _plain(rope["rope_theta"], _rotated(config, layer_type)), 1.0
    frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type if is_nested else None)
    return frequencies.tolist(), float(gain)


def original_context(keys: Keys) -> int:
    return int(keys.get(_ORIGINAL_CONTEXT, int, keys.get(CONTEXT)))


def _parameters(config: Any, layer_type: str = FULL) -> dict[str, Any]:
    return dict(config.rope_parameters.get(layer_type, config.rope_parameters))


def _rotated(config: Any, layer_type: str = FULL) -> int:
    head = head_size(config.per_layer_config[layer_type] if getattr(config, "is_heterogeneous", False) else config)
    return int(head * (_parameters(config, layer_type).get("partial_rotary_factor") or 1))


def _plain(base: float, rotated: int) -> list[float]:
    return [base ** (-i / rotated) for i in range(0, rotated, 2)]


def _divisors(config: Any) -> list[float]:
    """Rounded, so that every machine writes the same bytes."""
    frequencies = rotation(config)[0]
    plain = _plain(_parameters(config)["rope_theta"], 2 * len(frequencies))
    return [round(a / b, 4) if b else _UNROTATED for a, b in zip(plain, frequencies, strict=True)]


def _yarn_gain(factor: float, multiplier: float = 1) -> float:
    return 1 + multiplier * math.log(max(factor, 1)) / 10


@dataclass(frozen=True)
class Rope(Setting):
    types: tuple[str, ...] = ("linear", "yarn")  # the values of rope_type that llama.cpp has, besides the default
    partial: bool = False  # whether it can rotate only the start of each head

    def write(self, config: Any, keys: Keys) -> None:
        rope = _parameters(config)
        kind = "llama3" if "llama3" in self.types and _is_uniform_longrope(config) else rope["rope_type"]
        if kind not in (known := ("default", "dynamic", *self.types)):
            raise unsupported(keys, f"a rope_type among {', '.join(known)}", kind)
        keys.values[_BASE] = float(rope["rope_theta"])
        keys.values.setdefault(_ROTATED, _rotated(config) if self.partial else head_size(config))
        if kind == "linear":
            keys.values |= {_TYPE: kind, _FACTOR: float(rope["factor"])}
        elif kind == "yarn":
            factor = float(rope.get("factor") or config.max_position_embeddings / rope[_ORIGINAL])
            keys.values |= {_TYPE: kind, _FACTOR: factor, _ORIGINAL_CONTEXT: rope[_ORIGINAL]}
            self._write_yarn(rope, rotation(config)[1], keys)
        elif kind == "llama3":
            keys.vectors[_DIVISORS] = _divisors(config)
        elif kind == "longrope":
            keys.vectors |= {tensor: rope[name] for name, tensor in _LONGROPE.items()}
            keys.values |= {_TYPE: kind, _ORIGINAL_CONTEXT: rope[_ORIGINAL], _GAIN: rotation(config)[1]}
            keys.warnings.append(
                f"llama.cpp takes LongRoPE's long factors whenever its context is set above {rope[_ORIGINAL]:,} "
                "tokens, and transformers only for so long a text. For shorter ones, keep --ctx-size within that."
            )

    def read(self, keys: Keys, config: Config) -> None:
        rope = {"rope_type": "default", "rope_theta": keys.get(_BASE, float, 10000.0)}
        head, original = max(config["head_dim"], 1), original_context(keys)
        rotated, kind = keys.get(_ROTATED, int, head), keys.get(_TYPE, str, "linear")
        if self.partial:
            rope["partial_rotary_factor"] = rotated / head
        if divisors := keys.vectors.get(_DIVISORS):
            rope |= _llama3(rope["rope_theta"], divisors) or _longrope(keys, dict.fromkeys(_LONGROPE, divisors))
        elif keys.vectors:
            rope |= _longrope(keys, {name: keys.vectors.get(tensor) for name, tensor in _LONGROPE.items()})
        elif kind != "none" and (factor := keys.get(_FACTOR, float, 0.0)):
            rope |= {"rope_type": kind, "factor": factor}
            rope |= {_ORIGINAL: original, **self._read_yarn(keys)} if kind == "yarn" else {}
        config["rope_parameters"] = rope

    def exempt_fields(self) -> Collection[str]:
        return "rope_parameters", _ORIGINAL  # `rotation` is compared instead

    def _write_yarn(self, rope: Mapping[str, Any], gain: float, keys: Keys) -> None:
        if not math.isclose(rest := gain / self._own_gain(keys), 1, rel_tol=1e-5):
            keys.values[_GAIN] = rest

    def _read_yarn(self, keys: Keys) -> dict[str, Any]:
        gain = self._own_gain(keys) * keys.get(_GAIN, float, 1.0)
        return {} if gain == _yarn_gain(keys.get(_FACTOR, float)) else {"attention_factor": gain}

    def _own_gain(self, keys: Keys) -> float:
        """The gain that llama.cpp derives from the other keys."""
        return _yarn_gain(keys.get(_FACTOR, float))


def _is_uniform_longrope(config: Any) -> bool:
    """Whether it only divides each frequency, at any length, as Llama 3's scaling does."""
    rope = _parameters(config)
    return rope["rope_type"] == "longrope" and rope["long_factor"] == rope["short_factor"] and rotation(config)[1] == 1


def _longrope(keys: Keys, factors: Mapping[str, Sequence[float] | None]) -> dict[str, Any]:
    """LongRoPE can express any frequencies."""
    original = original_context(keys)
    scaling = {"factor": keys.get(CONTEXT) / max(original, 1), "attention_factor": keys.get(_GAIN, float, 1.0)}
    return {"rope_type": "longrope", _ORIGINAL: original, **factors, **scaling}


def _llama3(base: float, divisors: Sequence[float], original: int = 8192) -> dict[str, Any] | None:
    """The settings of the released Llamas, if they give these divisors. More programs know them than LongRoPE."""
    turns, factor = [original * x / math.tau for x in _plain(base or 1, 2 * len(divisors))], round(max(divisors), 3)
    for low, high in _LLAMA3_BANDS if factor > 0 else ():
        shares = (min(max((turn - low) / (high - low or 1e-9), 0), 1) for turn in turns)
        if all(
            math.isclose(d * (s + (1 - s) / factor), 1, rel_tol=1e-3) for d, s in zip(divisors, shares, strict=True)
        ):
            bands = {"low_freq_factor": low, "high_freq_factor": high}
            return {"rope_type": "llama3", "factor": factor, _ORIGINAL: original, **bands}
    return None


@dataclass(frozen=True)
class LocalRope(Rope):
    """Blocks with a sliding window rotate with no scaling, and perhaps with a base of their own."""

    has_own_base: bool = True

    def write(self, config: Any, keys: Keys) -> None:
        super().write(config, keys)
        if self.has_own_base:
            keys.values[_LOCAL_BASE] = float(_parameters(config, SLIDING)["rope_theta"])

    def read(self, keys: Keys, config: Config) -> None:
        super().read(keys, config)
        base = keys.get(_LOCAL_BASE if self.has_own_base else _BASE, float, 10000.0)
        local = {"rope_type": "default", "rope_theta": base}
        config["rope_parameters"] = {FULL: config["rope_parameters"], SLIDING: local}


class Gemma4Rope(Setting):
    """Full attention rotates only the first pairs of each head, which llama.cpp learns from their divisors."""

    def write(self, config: Any, keys: Keys) -> None:
        keys.values[_BASE] = float(_parameters(config)["rope_theta"])
        keys.values[_LOCAL_BASE] = float(_parameters(config, SLIDING)["rope_theta"])
        keys.vectors[_DIVISORS] = _divisors(config)

    def read(self, keys: Keys, config: Config) -> None:
        divisors = keys.vectors.get(_DIVISORS) or [1.0]
        share = sum(divisor < _UNROTATED / 2 for divisor in divisors) / len(divisors)
        full = {"rope_type": "proportional", "rope_theta": keys.get(_BASE, float), "partial_rotary_factor": share}
        local = {"rope_type": "default", "rope_theta": keys.get(_LOCAL_BASE, float, 10000.0)}
        config["rope_parameters"] = {FULL: full | ({"factor": divisors[0]} if divisors[0] != 1 else {}), SLIDING: local}

    def exempt_fields(self) -> Collection[str]:
        return ["rope_parameters"]


class Mistral3Rope(Rope):
    """YaRN with any ramp, and queries that grow with each original context's worth of positions."""

    _GROWTH = "attention.temperature_scale"
    _RAMP: Mapping[str, float] = {"beta_fast": 32.0, "beta_slow": 1.0}
    _FOR_OLLAMA: Mapping[str, str] = {  # its own engine reads these settings under other keys
        **{name: f"rope.scaling.{name}" for name in ("mscale", "mscale_all_dim", *_RAMP)},
        "llama_4_scaling_beta": "rope.scaling_beta",
    }

    def write(self, config: Any, keys: Keys) -> None:
        super().write(config, keys)
        rope = _parameters(config)
        keys.values[self._GROWTH] = float(rope.get("llama_4_scaling_beta") or 0)
        keys.values[_ORIGINAL_CONTEXT] = rope.get(_ORIGINAL) or config.max_position_embeddings
        keys.values |= {key: float(rope[name]) for name, key in self._FOR_OLLAMA.items() if rope.get(name)}

    def read(self, keys: Keys, config: Config) -> None:
        super().read(keys, config)
        config["rope_parameters"]["llama_4_scaling_beta"] = keys.get(self._GROWTH, float, 0.0)
        config["rope_parameters"][_ORIGINAL] = original_context(keys)

    def _write_yarn(self, rope: Mapping[str, Any], gain: float, keys: Keys) -> None:
        keys.values |= {f"rope.scaling.yarn_{name}": float(rope.get(name) or x) for name, x in self._RAMP.items()}
        keys.values[_LOG_MULTIPLIER] = float(rope.get("mscale_all_dim") or 0)
        super()._write_yarn(rope, gain, keys)

    def _read_yarn(self, keys: Keys) -> dict[str, Any]:
        ramp = {name: keys.get(f"rope.scaling.yarn_{name}", float, usual) for name, usual in self._RAMP.items()}
        multipliers = {"mscale": 1.0, "mscale_all_dim": keys.get(_LOG_MULTIPLIER, float, 0.0)}
        return ramp | multipliers | {"attention_factor": self._own_gain(keys) * keys.get(_GAIN, float, 1.0)}

    def _own_gain(self, keys: Keys) -> float:
        return super()._own_gain(keys) / _yarn_gain(keys.get(_FACTOR, float), keys.get(_LOG_MULTIPLIER, float, 0.0))


class DeepSeekRope(Rope):
    """YaRN's gain applies to each whole head, and not to its rotated part. GGUF holds a tenth of its multiplier."""

    def _write_yarn(self, rope: Mapping[str, Any], gain: float, keys: Keys) -> None:
        if not (multiplier := rope.get("mscale_all_dim")) or not math.isclose(gain, 1):
            raise unsupported(keys, "YaRN whose mscale equals its mscale_all_dim", rope)
        keys.values[_LOG_MULTIPLIER] = multiplier / 10
        super()._write_yarn(rope, gain, keys)

    def _read_yarn(self, keys: Keys) -> dict[str, Any]:
        return dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * keys.get(_LOG_MULTIPLIER, float), 6))

    def _own_gain(self, keys: Keys) -> float:
        return 1


class GptOssRope(Rope):
    """YaRN with `truncate: false`, which no key carries. Every gpt-oss has it, so rounding it is part of the loss."""

    def write(self, config: Any, keys: Keys) -> None:
        if config.rope_parameters["rope_type"] == "yarn" and not config.rope_parameters.get("truncate", True):
            config.rope_parameters = config.rope_parameters | {"truncate": True}  # what the keys are compared with
            keys.changed |= dict.fromkeys(("rope_parameters", "rope_scaling"), config.rope_parameters)
            keys.warnings.append(
                "The output rounds the ends of YaRN's ramp despite 'truncate: false', as every GGUF of gpt-oss does. "
                "That costs more the longer a text is, and 'lowbit eval' counts it."
            )
        super().write(config, keys)


class SectionedRope(Rope):
    """Qwen's multimodal RoPE: the pairs of a head follow a token's time, height and width in turn."""

    _SECTIONS = "rope.dimension_sections"

    def write(self, config: Any, keys: Keys) -> None:
        super().write(config, keys)
        sections = [*_parameters(config).get("mrope_section", (11, 11, 10))]
        pairs, cycle = keys.get(_ROTATED) // 2, sum(sections)
        # llama.cpp would leave a pair still that its section does not reach, where transformers has it follow time.
        if len(sections) != 3 or cycle != pairs or any(i // 3 >= sections[i % 3] for i in range(pairs)):
            raise unsupported(keys, f"an mrope_section that deals {pairs} pairs out in turn", sections)
        keys.values[self._SECTIONS] = [*sections, 0]

    def read(self, keys: Keys, config: Config) -> None:
        super().read(keys, config)
        sections = keys.listed(self._SECTIONS, length=4)[:3]
        config["rope_parameters"] |= {"mrope_section": sections, "mrope_interleaved": True}
