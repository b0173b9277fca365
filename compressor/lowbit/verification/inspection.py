"""Describe a checkpoint's contents, whether it is planned or on disk."""

from collections.abc import Mapping, Sequence

from lowbit.checkpoint.header import Spec
from lowbit.models.stored import layer_specs
from lowbit.quant.scheme import Layer
from lowbit.readers import Contents, vllm
from lowbit.reporting.reports import DenseGroup, InspectReport, LayerReport, Reader, SchemeUse
from lowbit.targets import WRITABLE


def describe(
    contents: Contents,
    readers: list[Reader],
    plain: Mapping[str, Spec],
    nbytes: int,
    reasons: Mapping[str, str],
    errors: Mapping[str, float],
) -> InspectReport:
    """`reasons` says why each dense matrix is dense, and `errors` has the layer errors that are known."""
    layers = contents.layers
    reports = [
        LayerReport(
            name=x.name,
            shape=x.shape,
            bits=x.grid.bits if x.scheme.weights else None,
            format=x.format,
            scheme=str(x.scheme),
            error=errors.get(x.name),
        )
        for x in layers
    ]
    parameters = sum(layer.size for layer in layers) + sum(spec.size for spec in plain.values())
    is_ours = all(layer.format in WRITABLE for layer in layers)
    return InspectReport(
        bytes=nbytes,
        weight_files=[*contents.weight_files],
        parameters=parameters,
        bits_per_weight=_bits_per_weight(layers) if layers else None,
        bits_per_parameter=round(8 * nbytes / max(parameters, 1), 3),
        schemes=_schemes(layers),
        layers=reports,
        worst_layers=sorted((r for r in reports if r.error), key=lambda r: -(r.error or 0))[:3],
        dense=_dense(plain, reasons),
        readers=readers,
        tensor_parallel=vllm.tensor_parallel_sizes(contents) if _in_vllm(readers) and is_ours else [],
    )


def _in_vllm(readers: Sequence[Reader]) -> bool:
    return any(reader.loads and reader.name.startswith(vllm.NAME) for reader in readers)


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
