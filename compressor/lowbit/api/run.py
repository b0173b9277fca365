"""`lowbit.load`, `lowbit.generate` and `lowbit.bench`, which run a model on the bundled kernels."""

import gc
import os
import secrets
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from lowbit.api.common import resource_failures
from lowbit.calibration.answers import transcribe
from lowbit.checkpoint.data import CPU
from lowbit.checkpoint.names import PathLike, absolute
from lowbit.data.media import Media
from lowbit.data.records import asking
from lowbit.data.samples import Encoder
from lowbit.data.text import start_tokens
from lowbit.errors import InputError, ResourceError
from lowbit.hub.locate import locate_source
from lowbit.models.skeleton import quietly
from lowbit.models.stored import StoredModel
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import BenchReport, GenerateReport, Speed, Timing
from lowbit.reporting.wording import first_line
from lowbit.runtime.decoding import PlainDecoder, Sampling, check_length, decoder_for
from lowbit.runtime.language import end_tokens, load_tokenizer, predicts_text, reads_text, writes_text
from lowbit.runtime.lazy_model import LazyModel
from lowbit.runtime.loading import load_model
from lowbit.runtime.samples import Sample
from lowbit.sources.adapter import open_source
from lowbit.workers import choose_device


@resource_failures()
def load(
    model: PathLike, *, revision: str | None = None, device: str = "auto", progress: Progress | None = None
) -> Any:
    """A transformers model, for inference, whose compressed layers stay packed and run on the bundled kernels.

    On the CPU they run on the kernels' torch twins, which are slow.
    """
    progress = progress or Progress()
    worker = choose_device(device)
    return load_model(open_source(locate_source(model, revision, progress)), worker, progress)


@resource_failures()
def generate(
    model: PathLike,
    prompt: str,
    *,
    images: PathLike | Sequence[PathLike] = (),
    audio: PathLike | Sequence[PathLike] = (),
    max_new_tokens: int = 128,
    chat: bool = True,
    sample: bool = False,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: int | None = None,
    revision: str | None = None,
    device: str = "auto",
    stream: Callable[[str], object] | None = None,
    progress: Progress | None = None,
) -> GenerateReport:
    """Continue `prompt`, through the chat template if there is one. `stream` gets the text as it comes.

    `images` and `audio` are files that the prompt is about. It may then be empty, as it must be for a transcriber.
    It is greedy, unless `temperature`, `top_p` or `top_k` is given. With `sample`, the model's generation config
    supplies those that are not. Without a `seed`, one is drawn and reported.
    """
    progress = progress or Progress()
    media = [*_files("image", images), *_files("audio", audio)]
    if max_new_tokens < 1 or not (prompt.strip() or media):
        raise InputError("Give a --prompt with some text, and --max-new-tokens of at least 1.")
    if media and not chat:
        raise InputError("Images and audio go through the chat template. Leave out --no-chat.")
    asked = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
    given: dict[str, Any] = {key: value for key, value in asked.items() if value is not None}
    sampling = Sampling(1 if sample or given else 0, seed=secrets.randbits(32) if seed is None else seed)
    sampling = replace(sampling, **given)
    worker = choose_device(device)
    stored = open_source(locate_source(model, revision, progress))
    tokenizer, lazy = load_tokenizer(stored.checkpoint), LazyModel(stored, CPU)
    if not predicts_text(lazy.model):
        raise InputError(f"{type(lazy.model).__name__} does not predict text. Run it with lowbit.load.")
    transcribes = not reads_text(lazy.model)
    if transcribes and (len(media) != 1 or prompt.strip() or sampling.temperature):
        raise InputError("This model transcribes. Give it one file with --audio or --image, no prompt and no sampling.")
    if media:
        question = Encoder(lazy, max_new_tokens).prompt(asking(media, prompt), "the prompt")
    else:
        question = Sample(torch.tensor([_encode(prompt, tokenizer, chat)]))
    check_length(lazy.model, question.length, max_new_tokens)

    loaded, ids = load_model(stored, worker, progress), question.tokens.to(worker)
    transcript = _Transcript(tokenizer, end_tokens(loaded.generation_config, tokenizer), stream)
    if sample:
        sampling = _with_defaults(sampling, loaded.generation_config, [key for key in asked if key not in given])
    decoder = (
        PlainDecoder(loaded, sampling, question.given(loaded, worker))
        if media
        else decoder_for(loaded, 1, question.length + max_new_tokens, sampling)
    )
    started = time.perf_counter()
    if transcribes:
        tokens, start = transcribe(loaded, question.given(loaded, worker), tokenizer, max_new_tokens)
        transcript.tokens = tokens[start:]
    else:
        decoder.run(ids, torch.ones_like(ids), max_new_tokens, transcript.add)
    return GenerateReport(
        text=transcript.flush(final=True),
        token_ids=transcript.tokens,
        prompt_tokens=ids.shape[1],
        seconds=round(time.perf_counter() - started, 4),
        path=decoder.name,
        sampling=asdict(sampling) if sampling.temperature else None,
    )


def _files(kind: str, paths: PathLike | Sequence[PathLike]) -> list[Media]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [Media(kind, absolute(path), f"--{kind} {path}") for path in listed]


def _with_defaults(sampling: Sampling, config: Any, keys: list[str]) -> Sampling:
    for key in keys:
        if (value := getattr(config, key)) is None:
            continue
        try:
            number: Any = max(int(value), 0) if key == "top_k" else float(value)
            sampling = replace(sampling, **{key: number})
        except (InputError, TypeError, ValueError, OverflowError):
            option = "--" + key.replace("_", "-")
            raise InputError(f"generation_config.json has a {key} of {value!r}. Give {option} yourself.") from None
    return sampling


def _encode(prompt: str, tokenizer: Any, chat: bool) -> list[int]:
    prompt = prompt.encode(errors="replace").decode()  # a shell can pass bytes that are no text
    with quietly():
        if not (chat and tokenizer.chat_template):
            ids, start = list(tokenizer(prompt).input_ids), start_tokens(tokenizer)
            return ids if ids[: len(start)] == start else start + ids
        try:
            text = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # templates raise what they like
            raise InputError(f"The chat template fails ({first_line(error)}). Pass --no-chat.") from error
        return list(tokenizer(text, add_special_tokens=False).input_ids)


class _Transcript:
    def __init__(self, tokenizer: Any, endings: set[int], stream: Callable[[str], object] | None) -> None:
        self.tokenizer, self.endings, self.stream = tokenizer, endings, stream
        self.tokens: list[int] = []
        self.sent = 0

    def add(self, step: Tensor) -> bool:
        self.tokens.append(int(step))
        if self.stream:
            self.flush(final=False)
        return self.tokens[-1] in self.endings

    def flush(self, final: bool) -> str:
        """A character can take several tokens, so an unfinished one is held back."""
        text: str = self.tokenizer.decode(self.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        ready = text if final else text.rstrip("\ufffd")
        if self.stream and len(ready) > self.sent:
            self.stream(ready[self.sent :])
            self.sent = len(ready)
        return text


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
    lazy = LazyModel(stored, CPU)
    if not writes_text(lazy.model):
        raise InputError(f"{type(lazy.model).__name__} does not predict text from text alone, which bench times.")
    check_length(lazy.model, input_len, output_len)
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
