"""Describe a checkpoint's contents, whether it is planned or on disk."""

import re
from collections.abc import Mapping, Sequence

from lowbit.checkpoint.header import Spec
from lowbit.formats import FORMATS
from lowbit.formats.stored import layer_specs
from lowbit.quant.scheme import Layer
from lowbit.reporting.reports import DenseGroup, InspectReport, LayerReport, Reader, SchemeUse

_SPLIT_BY_INPUTS = re.compile(r"\.(o_proj|out_proj|down_proj|w2|fc2|dense|dense_4h_to_h)$")


def describe(
    layers: Sequence[Layer],
    plain: Mapping[str, Spec],
    nbytes: int,
    reasons: Mapping[str, str],
    errors: Mapping[str, float],
) -> InspectReport:
    """`reasons` says why each dense matrix is dense, and `errors` has the layer errors that are known."""
    reports = [
        LayerReport(
            name=x.name, shape=(x.rows, x.columns), format=x.format, scheme=str(x.scheme), error=errors.get(x.name)
        )
        for x in layers
    ]
    parameters = sum(layer.size for layer in layers) + sum(spec.size for spec in plain.values())
    return InspectReport(
        bytes=nbytes,
        parameters=parameters,
        bits_per_weight=_bits_per_weight(layers) if layers else None,
        bits_per_parameter=round(8 * nbytes / max(parameters, 1), 3),
        schemes=_schemes(layers),
        layers=reports,
        worst_layers=sorted((r for r in reports if r.error), key=lambda r: -(r.error or 0))[:3],
        dense=_dense(plain, reasons),
        readers=_readers(layers),
        tensor_parallel=[gpus for gpus in (1, 2, 4, 8) if all(_splits(layer, gpus) for layer in layers)],
    )


def _bits_per_weight(layers: Sequence[Layer]) -> float:
    stored = sum(spec.nbytes for layer in layers for spec in layer_specs(layer).values())
    return round(8 * stored / sum(layer.size for layer in layers), 3)


def _schemes(layers: Sequence[Layer]) -> list[SchemeUse]:
    users: dict[tuple[str, str], list[Layer]] = {}
    for layer in layers:
        users.setdefault((layer.format, str(layer.scheme)), []).append(layer)
    return [
        SchemeUse(format=format, scheme=scheme, layers=len(group), bits_per_weight=_bits_per_weight(group))
        for (format, scheme), group in users.items()
    ]


def _dense(plain: Mapping[str, Spec], reasons: Mapping[str, str]) -> list[DenseGroup]:
    groups: dict[str, list[str]] = {}
    for name in plain:
        groups.setdefault(reasons.get(name, "norms and biases"), []).append(name)
    found = [
        DenseGroup(reason=r, names=names, bytes=sum(plain[n].nbytes for n in names)) for r, names in groups.items()
    ]
    return sorted(found, key=lambda group: -group.bytes)


def _readers(layers: Sequence[Layer]) -> list[Reader]:
    """Software loads a checkpoint if it loads every format in it."""
    if not layers:
        return [Reader(name=name, loads=True) for name in ("transformers", "vLLM")]
    verdicts: dict[str, Reader] = {}
    for format in dict.fromkeys(layer.format for layer in layers):
        for reader in FORMATS[format].readers([layer for layer in layers if layer.format == format]):
            rivals = (verdicts.get(reader.name, reader), reader)
            verdicts[reader.name] = max(rivals, key=lambda r: (not r.loads, len(r.note)))
    if len({layer.scheme for layer in layers}) > 1 and (found := verdicts["transformers"]).loads:
        note = f"{found.note}; not with dequantize=True, which assumes one scheme"
        verdicts["transformers"] = found.model_copy(update={"note": note})
    return list(verdicts.values())


def _splits(layer: Layer, gpus: int) -> bool:
    if not _SPLIT_BY_INPUTS.search(layer.name):
        return layer.rows % gpus == 0
    return layer.columns % (gpus * (layer.scheme.group if isinstance(layer.scheme.group, int) else 1)) == 0
