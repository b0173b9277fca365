"""`lowbit.bench`."""

import gc
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch

from lowbit.api.common import resource_failures
from lowbit.checkpoint.adapter import locate_source
from lowbit.checkpoint.data import CPU
from lowbit.checkpoint.locate import PathLike
from lowbit.errors import InputError, ResourceError
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import BenchReport, Speed, Timing
from lowbit.run.pool import choose_device
from lowbit.runtime.decoding import check_length, decoder_for
from lowbit.runtime.language import require_language_model
from lowbit.runtime.lazy_model import LazyModel
from lowbit.runtime.loading import load_model
from lowbit.sources.adapter import open_source
from lowbit.sources.model import StoredModel

WARM_UPS, RUNS = 2, 3  # the first compiles the kernels, and the second records the graphs


@resource_failures()
def bench(
    model: PathLike,
    *,
    batch: int | Sequence[int] = 1,
    input_len: int = 256,
    output_len: int = 32,
    dense: bool = True,
    revision: str | None = None,
    progress: Progress | None = None,
) -> BenchReport:
    """Time whole requests on random prompts, packed and then expanded to 16 bits, in the same runtime."""
    progress = progress or Progress()
    batches = [batch] if isinstance(batch, int) else list(batch)
    if not batches or min(*batches, input_len, output_len) < 1:
        raise InputError("--batch, --input-len and --output-len must each be at least 1.")
    stored = open_source(locate_source(model, revision, progress))
    outline = LazyModel(stored, CPU)
    require_language_model(outline.model)
    check_length(outline.model.config, input_len, output_len)
    if (device := choose_device("auto")) == CPU:
        raise ResourceError("bench times the GPU kernels, and torch finds no GPU. Run it on a GPU machine.")

    request = batches, input_len, output_len
    packed, expanded, warnings = _measure(stored, True, device, *request, progress), None, []
    try:
        expanded = _measure(stored, False, device, *request, progress) if dense else None
    except (ResourceError, torch.OutOfMemoryError):
        warnings.append("The dense model does not fit on this GPU, so it was not timed.")
    name = torch.cuda.get_device_name(device)
    return BenchReport(
        device=name, input_len=input_len, output_len=output_len, compressed=packed, dense=expanded, warnings=warnings
    )


def _measure(
    stored: StoredModel,
    packed: bool,
    device: torch.device,
    batches: list[int],
    input_len: int,
    output_len: int,
    progress: Progress,
) -> Speed:
    gc.collect()
    before = torch.cuda.memory_allocated(device)
    model = load_model(stored, device, progress, packed)
    weights = torch.cuda.memory_allocated(device) - before
    progress.start("Timing the packed model" if packed else "Timing the dense model")
    timings = []
    for batch in batches:
        gc.collect()
        torch.cuda.reset_peak_memory_stats(device)
        decoder = decoder_for(model, batch, input_len + output_len)
        seconds = time_requests(decoder, batch, input_len, output_len, WARM_UPS, RUNS)
        peak, path = torch.cuda.max_memory_allocated(device) - before, decoder.name
        speed = round(batch * output_len / seconds, 1)
        timings.append(Timing(batch=batch, seconds=round(seconds, 5), tokens_per_second=speed, peak_bytes=peak))
        del decoder
    return Speed(path=path, weight_bytes=weights, timings=timings)


def time_requests(decoder: Any, batch: int, input_len: int, output_len: int, warm_ups: int, runs: int) -> float:
    """The median time from a prompt on the GPU to its last token on the host, with each token fetched as it comes."""
    model = decoder.model
    vocabulary, generator = model.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    times = []
    for _ in range(warm_ups + runs):
        ids = torch.randint(vocabulary, (batch, input_len), generator=generator).to(model.device)
        started = time.perf_counter()
        decoder.run(ids, torch.ones_like(ids), output_len, lambda tokens: not tokens.tolist())
        times.append(time.perf_counter() - started)
    return statistics.median(times[warm_ups:])
