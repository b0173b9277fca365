"""The three checks: files, kernels and source. One pass gathers the findings, and each check judges its own."""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowbit.checkpoint.data import CPU, same_bytes, sha256
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.manifest import Manifest
from lowbit.checkpoint.names import ADAPTER_CONFIG, EDITABLE, MANIFEST, is_loaded
from lowbit.errors import InputError, ResourceError
from lowbit.models.stored import Batch, StoredModel, in_batches
from lowbit.quant.pieces import all_finite
from lowbit.quant.scheme import Layer
from lowbit.quant.weights import Weights
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import Check, KernelCheck, SourceCheck, VerifyReport
from lowbit.reporting.wording import count, natural, some
from lowbit.verification.kernels import TOLERANCE, Backend, kernel_deviations
from lowbit.workers import Task, run_tasks
from lowbit_kernels import UnsupportedError


@dataclass
class Findings:
    """What one pass over a checkpoint found. Threads add to it under different keys."""

    checksums: dict[str, str] = field(default_factory=dict)
    undecodable: dict[str, str] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    deviations: dict[str, float] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)  # layers that no kernel serves, and why
    errors: dict[str, float] = field(default_factory=dict)
    unchanged: dict[str, bool] = field(default_factory=dict)  # plain tensors, against the source


def checksum_files(files: Mapping[str, Path], progress: Progress) -> dict[str, str]:
    findings = Findings()
    _run("Taking checksums", _checksum_tasks(files, findings), CPU, progress)
    return findings.checksums


def examine(
    model: StoredModel,
    backend: Backend,
    progress: Progress,
    *,
    files: Mapping[str, Path],
    source: StoredModel | None,
    measure: Iterable[str],
) -> Findings:
    """Take checksums of `files`, decode every layer, and measure the layers in `measure` against `source`."""
    findings = Findings()
    # A tied weight may be stored here and not in the source.
    measured = {name for name in measure if source and (name in source.layers or name in source.matrices)}
    originals = source.dense_specs() if source else {}
    tasks = _checksum_tasks(files, findings)  # the longest tasks go first
    for name, spec in model.dense_specs().items():
        if source and name in originals:
            tasks.append(Task(partial(_compare, name, model, source, findings), spec.nbytes))
    for batch in _batches(model, measured, backend.device):
        original = source if batch.names[0] in measured else None
        check = partial(_examine_layers, batch, model, original, backend, findings)
        stored = sum(part.spec.nbytes for name in batch.names for part in model.parts[name].values())
        tasks.append(Task(check, stored, memory=batch.joined.size * (6 if backend.name or original else 2)))
    _run("Verifying", tasks, backend.device, progress)
    return findings


def _batches(model: StoredModel, measured: Collection[str], device: torch.device) -> list[Batch]:
    """Group layers for checking. A group is measured whole or not at all, and a layer with a bias stays alone."""
    kinds: dict[object, list[Layer]] = {}
    for name, layer in model.layers.items():
        kinds.setdefault(name if model.has_bias(name) else name in measured, []).append(layer)
    return [batch for layers in kinds.values() for batch in in_batches(layers, device)]


def _run(stage: str, tasks: list[Task], device: torch.device, progress: Progress) -> None:
    progress.start(stage, sum(task.size for task in tasks))
    run_tasks(tasks, device, progress)


def _checksum_tasks(files: Mapping[str, Path], findings: Findings) -> list[Task]:
    def take(name: str) -> None:
        findings.checksums[name] = sha256(files[name])

    return [Task(partial(take, name), path.stat().st_size) for name, path in files.items()]


def _compare(name: str, model: StoredModel, source: StoredModel, findings: Findings) -> None:
    if source.is_verbatim(name) and model.is_verbatim(name):
        findings.unchanged[name] = same_bytes(model.plain[name], source.plain[name])
    else:  # an expert of a stack, or a bias or norm that holds a layer's scale or factors
        expected, stored = source.tensor(name, CPU), model.plain.get(name)
        if stored and stored.rewrite:
            expected = stored.rewrite.undo(stored.rewrite.apply(expected, stored.spec.dtype))
        findings.unchanged[name] = torch.equal(model.tensor(name, CPU), expected)


def _examine_layers(
    batch: Batch, model: StoredModel, source: StoredModel | None, backend: Backend, findings: Findings
) -> None:
    names, device = batch.names, backend.device

    def note(faults: dict[str, str], fault: Exception) -> None:
        """If a batch fails, its layers are checked one by one, so that the error names the layer."""
        if len(names) == 1:
            faults[names[0]] = str(fault)
            return
        for single in batch.singly():
            _examine_layers(single, model, source, backend, findings)

    try:
        weights, bias = _decoded(batch, model, device)
    except InputError as error:
        note(findings.undecodable, error)
        return
    findings.fingerprints.update(zip(names, weights.fingerprints(len(names)), strict=True))
    if source:
        findings.errors.update(zip(names, weights.errors(batch.matrix(source, device), len(names)), strict=True))
    if backend.name:
        try:
            findings.deviations.update(zip(names, kernel_deviations(model, batch, weights, bias, backend), strict=True))
        except UnsupportedError as obstacle:
            note(findings.unsupported, obstacle)


def _decoded(batch: Batch, model: StoredModel, device: torch.device) -> tuple[Weights, Tensor | None]:
    name, weights = batch.names[0], batch.weights(model, device)
    bias = model.tensor(f"{name}.bias", device) if model.has_bias(name) else None
    if not weights.is_finite() or not (bias is None or all_finite(bias)):
        raise InputError(f"{name} decodes to NaN or Inf.")
    return weights, bias


_AGAIN = "Fetch it again, or compress again."


def report(files: Check, kernels: KernelCheck, source: SourceCheck, warnings: list[str]) -> VerifyReport:
    ok = all(check.status != "failed" for check in (files, kernels, source))
    return VerifyReport(ok=ok, files=files, kernels=kernels, source=source, warnings=warnings)


def unreadable(problems: list[str]) -> VerifyReport:
    skipped: dict[str, Any] = {"status": "not checked", "detail": "the files cannot be read"}
    files = Check(status="failed", detail="the checkpoint cannot be read", problems=problems)
    return report(files, KernelCheck(**skipped), SourceCheck(**skipped), [])


def judge_files(model: StoredModel, manifest: Manifest | None, findings: Findings) -> Check:
    problems = [message for _, message in _in_order(findings.undecodable)] + stray_problems(model.checkpoint, manifest)
    done = f"{count(len(model.layers), 'layer')} decoded"
    if manifest:
        problems += checksum_problems(manifest, findings.checksums) + _layer_problems(model, manifest, findings)
        done += f" to the numbers that were packed; SHA-256 of {count(len(manifest.files), 'file')}"
    else:
        done += f"; no checksums, as there is no {MANIFEST}"
    if problems:
        return Check(status="failed", detail="the checkpoint is damaged", problems=problems)
    return Check(status="passed", detail=done)


def checksum_problems(manifest: Manifest, checksums: Mapping[str, str]) -> list[str]:
    return [
        f"{name} {'does not match its checksum' if name in checksums else 'is missing'}. {_AGAIN}"
        for name, checksum in manifest.files.items()
        if checksums.get(name) != checksum and name not in EDITABLE
    ]


def stray_problems(checkpoint: Checkpoint, manifest: Manifest | None) -> list[str]:
    """Files that make a loader build another model than the one that is checked."""
    strays = [name for name in checkpoint.shards if manifest and name not in manifest.files]
    problems = [f"Loaders would read {name}, which lowbit did not write. Remove it." for name in strays]
    if ADAPTER_CONFIG in checkpoint.files:
        problems.append(
            f"The folder holds an adapter ({ADAPTER_CONFIG}), which transformers would load on top of the model "
            "that was checked. Move the adapter to a folder of its own."
        )
    return problems


def file_warnings(checkpoint: Checkpoint, manifest: Manifest | None, checksums: Mapping[str, str]) -> list[str]:
    if manifest is None:
        return []
    edited = [name for name in EDITABLE if name in checksums and manifest.files.get(name) != checksums[name]]
    warnings = [f"{name} has changed since it was written." for name in edited]
    added = [name for name in checkpoint.files if name not in manifest.files and name != MANIFEST and "/" not in name]
    if read := [name for name in added if is_loaded(name) or name.endswith((".json", ".jinja", ".model", ".py"))]:
        warnings.append(f"Added since it was written, and not checked: {some(read, 10)}. Loaders may read such files.")
    return warnings


def _layer_problems(model: StoredModel, manifest: Manifest, findings: Findings) -> list[str]:
    problems = []
    if odd := sorted(manifest.layers.keys() ^ model.layers.keys(), key=natural):
        problems.append(f"config.json and {MANIFEST} disagree on whether {some(odd)} is compressed. {_AGAIN}")
    for name, fingerprint in _in_order(findings.fingerprints):
        if name in manifest.layers and manifest.layers[name].fingerprint != fingerprint:
            problems.append(f"{name} decodes to other codes or scales than were packed. {_AGAIN}")
    return problems


def judge_kernels(backend: Backend, findings: Findings, require_gpu: bool) -> KernelCheck:
    if not backend.name:
        return KernelCheck(status="not checked", detail=f"no kernel ran: {backend.obstacle}")
    deviations, on_gpu = findings.deviations, backend.device.type == "cuda"
    facts: dict[str, Any] = {
        "ran": on_gpu and bool(deviations),
        "backend": backend.name,
        "device": backend.device_name,
        "layers": len(deviations),
        "largest_deviation": max(deviations.values(), default=None),
    }
    problems = [
        f"{name}: the {backend.name} kernel is off by {found:.3g} of the output's size, past {TOLERANCE}. "
        "Do not run this model on these kernels, and report it with the GPU's name."
        for name, found in _in_order(deviations)
        if found > TOLERANCE
    ]
    if problems:
        return KernelCheck(status="failed", detail="the kernels disagree with the files", problems=problems, **facts)
    if findings.unsupported or not deviations:
        reason = next(iter(findings.unsupported.values()), "no compressed layer could be read")
        scope = f" for {count(len(findings.unsupported), 'layer')}" if deviations else ""
        detail = f"no kernel ran{scope}: {reason}"
        if require_gpu and findings.unsupported:
            raise ResourceError(f"--require-gpu was given, but {detail}. Use another GPU, or leave it out.")
        return KernelCheck(status="not checked", detail=detail, **facts)
    batches = some(map(str, sorted(set(backend.batches))))
    agree = f"{count(len(deviations), 'layer')} agree with the decoded weights at batch {batches}"
    if not on_gpu:
        return KernelCheck(status="not checked", detail=f"no kernel ran; on the torch twins, {agree}", **facts)
    return KernelCheck(status="passed", detail=f"{agree} ({backend.name}, {backend.device_name})", **facts)


def judge_source(manifest: Manifest | None, findings: Findings) -> SourceCheck:
    """A layer that was not measured again has its recorded error: its fingerprint shows it is the same."""
    recorded = {name: record.error for name, record in manifest.layers.items()} if manifest else {}
    errors = dict(_in_order(recorded | findings.errors))
    problems = [
        f"{name} is {found:.3%} from the source, but was {recorded[name]:.3%} from it when compressed. "
        "Check that this is the right source; if it is, compress again."
        for name, found in errors.items()
        if name in recorded and not math.isclose(found, recorded[name], rel_tol=1e-4, abs_tol=1e-9)
    ]
    trained = set(manifest.distillation.norms if manifest and manifest.distillation else ())
    untrained = {name: same for name, same in findings.unchanged.items() if name not in trained}
    if changed := [name for name, same in _in_order(untrained) if not same]:
        problems.append(f"{some(changed)} should equal the source, and does not. Check that this is the right source.")
    mean = statistics.fmean(errors.values()) if errors else 0.0
    detail = f"mean weight error {mean:.2%}; {count(len(untrained), 'dense tensor')} identical"
    return SourceCheck(
        status="failed" if problems else "passed",
        detail="the checkpoint does not match this source" if problems else detail,
        problems=problems,
        mean_error=round(mean, 6),
        errors=errors,
    )


def _in_order(by_name: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return sorted(by_name.items(), key=lambda item: natural(item[0]))
