"""Download a model's needed files, all at one commit, into the hub's cache; and retry requests, uploads included."""

import contextlib
import errno
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import tenacity
from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, get_token, hf_hub_download, hf_hub_url
from huggingface_hub.utils import parse_ratelimit_headers, tqdm  # type: ignore[attr-defined]

from lowbit.checkpoint.files import LARGEST_JSON
from lowbit.checkpoint.folder import find_shards, list_files
from lowbit.checkpoint.names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    DRAFT_FILES,
    INDEXES,
    MANIFEST,
    Wanted,
    is_clutter,
    is_only_adapter,
    is_projector,
    is_single_file_model,
    is_weights,
)
from lowbit.errors import InputError, LowbitError, ResourceError
from lowbit.reporting.progress import Progress
from lowbit.reporting.wording import first_line, without_tokens

Result = TypeVar("Result")

ATTEMPTS = 5
RATE_WINDOW = 300  # seconds; the hub counts requests in windows of five minutes


class Snapshot:
    """A model on the hub. Creating it downloads every file but the weights. `folder` is named after the commit."""

    def __init__(self, hub_id: str, revision: str | None, progress: Progress, wanted: Wanted = "model") -> None:
        self.hub_id, self.progress = hub_id, progress
        progress.start(f"Looking up {hub_id}")
        with _translated_errors(hub_id, revision):
            self.folder = self._fetch_config(wanted, revision).parent
            self.sizes = self._list_files()
            for name in self.sizes:
                if name in (*INDEXES, ADAPTER_CONFIG, *DRAFT_FILES) or not is_weights(name):
                    self._fetch(name, self.folder.name, Progress())
        self.is_adapter = wanted == "adapter" or is_only_adapter(self.sizes or list_files(self.folder))
        if self.is_adapter or not self.sizes:
            shards = [name for name in ADAPTER_WEIGHTS if name in self.sizes][:1]
        else:
            shards = find_shards(self.folder, {name: self.folder / name for name in self.sizes})[0]
            shards += filter(is_projector, self.sizes) if is_single_file_model(shards[0]) else ()
        self.absent_shards = [name for name in shards if name in self.sizes and not (self.folder / name).exists()]

    def fetch_weights(self) -> None:
        if self.absent_shards:
            self.progress.start("Downloading", sum(self.sizes[name] for name in self.absent_shards))
            with _translated_errors(self.hub_id, None):
                for name in self.absent_shards:
                    self._fetch(name, self.folder.name, self.progress)

    @contextlib.contextmanager
    def stubbed_files(self) -> Iterator[dict[str, Path]]:
        """The snapshot's files by name, with a header-only stub for each shard that is not downloaded yet."""
        files = list_files(self.folder)
        with tempfile.TemporaryDirectory() as scratch:
            for name in self.absent_shards:
                with _translated_errors(self.hub_id, None):
                    try:
                        files[name] = self._write_stub(name, Path(scratch, name))
                    except (errors.SafetensorsParsingError, AttributeError, IndexError, TypeError):
                        # The header is damaged, or past the client's limit of 25 MB. Our own reader tells which.
                        files[name] = self._fetch(name, self.folder.name, Progress())
            yield files

    def _retry_rate_limits(self, action: Callable[[], Result]) -> Result:
        return retrying(action, lambda error: status_of(error) == 429, self.progress)

    def _fetch_config(self, wanted: Wanted, revision: str | None) -> Path:
        try:
            return self._fetch(ADAPTER_CONFIG if wanted == "adapter" else CONFIG, revision, Progress())
        except errors.EntryNotFoundError as error:
            if wanted == "adapter" and isinstance(error, errors.RemoteEntryNotFoundError):
                raise InputError(f"{self.hub_id} has no {ADAPTER_CONFIG}. Give a PEFT adapter.") from None
            # The folder of a GGUF that lowbit wrote has no config.
            for name in {"either": (ADAPTER_CONFIG, MANIFEST), "model": (MANIFEST,)}.get(wanted, ()):
                with contextlib.suppress(errors.EntryNotFoundError):
                    return self._fetch(name, revision, Progress())
            raise

    def _list_files(self) -> dict[str, int]:
        try:
            ask = partial(HfApi().model_info, self.hub_id, revision=self.folder.name, files_metadata=True)
            listed = self._retry_rate_limits(ask).siblings or []
        except Exception as error:
            if _refusal(error, self.hub_id, None):
                raise
            self.progress.warn(f"The hub cannot be reached, so the cached files of {self.hub_id} are used.")
            return {}
        return {f.rfilename: f.size or 0 for f in listed if not any(map(is_clutter, f.rfilename.split("/")))}

    def _fetch(self, name: str, revision: str | None, progress: Progress) -> Path:
        download = partial(hf_hub_download, self.hub_id, name, revision=revision, tqdm_class=_tqdm_class(progress))
        return Path(str(self._retry_rate_limits(download)))

    def _write_stub(self, name: str, path: Path) -> Path:
        """A sparse file with a shard's tensor entries and size. Spaces stand for the rest of its header."""
        if not self.sizes[name]:  # a mirror may list no sizes
            url = hf_hub_url(self.hub_id, name, revision=self.folder.name)
            self.sizes[name] = self._retry_rate_limits(partial(get_hf_file_metadata, url)).size or 0
        parse = partial(HfApi().parse_safetensors_file_metadata, self.hub_id, name, revision=self.folder.name)
        tensors = self._retry_rate_limits(parse).tensors
        entries = {n: {"dtype": t.dtype, "shape": t.shape, "data_offsets": t.data_offsets} for n, t in tensors.items()}
        data_bytes = max((tensor.data_offsets[1] for tensor in tensors.values()), default=0)
        header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
        header = header.ljust(min(self.sizes[name] - 8 - data_bytes, LARGEST_JSON))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(len(header).to_bytes(8, "little") + header)
        os.truncate(path, self.sizes[name])
        return path


def _tqdm_class(progress: Progress) -> Any:
    class ProgressAdapter(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            progress.advance(int(n or 0))

        # Xet reports the bytes on the wire too. Without these it would make a second bar, and count each byte twice.
        def update_transfer(self, n: float | None = 1) -> None:
            pass

        def set_transfer_postfix_str(self, *args: Any, **options: Any) -> None:
            pass

    return ProgressAdapter


@contextlib.contextmanager
def _translated_errors(hub_id: str, revision: str | None) -> Iterator[None]:
    """Turn the hub client's errors into lowbit's, each with a remedy."""
    try:
        yield
    except LowbitError:
        raise
    except Exception as error:  # the HTTP library's own classes differ between releases
        if isinstance(error, OSError) and (error.errno == errno.EDQUOT or os.strerror(errno.ENOSPC) in str(error)):
            full = f"No space is left on the disk of the hub's cache, {constants.HF_HUB_CACHE}"
            raise ResourceError(f"{full}. Free some, or set HF_HUB_CACHE.") from None
        if _is_over_limit(error):
            raise ResourceError(f"The hub limits the download of {hub_id}: {reason_of(error)}. Try later.") from None
        if refusal := _refusal(error, hub_id, revision):
            raise InputError(refusal) from None
        if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
            raise ResourceError(
                f"{hub_id} is not in the cache, and the hub cannot be reached. Check the network, HF_ENDPOINT and "
                "HF_HUB_OFFLINE, or give a local folder."
            ) from None
        raise ResourceError(f"Cannot fetch {hub_id}: {without_tokens(first_line(error))}. Try again.") from None


def _is_over_limit(error: BaseException) -> bool:
    """Whether a rate limit or the download quota was hit. Only newer clients have the quota's error class."""
    is_quota = any(type(cause).__name__ == "EgressLimitError" for cause in (error, error.__cause__))
    return is_quota or status_of(error) in (402, 429)


def _refusal(error: BaseException, hub_id: str, revision: str | None) -> str | None:
    """The message for a gated, missing or misnamed repository; None for other errors."""
    match error:
        case errors.GatedRepoError():
            return f"{hub_id} is gated. Ask for access on its page, then set HF_TOKEN or run 'hf auth login'."
        case errors.RevisionNotFoundError():
            return f"{hub_id} has no revision '{revision}'. Check --revision."
        case errors.RemoteEntryNotFoundError():
            return f"{hub_id} has no {CONFIG}, or does not exist. Give a transformers model."
        case errors.HFValidationError():
            return f"'{hub_id}' is neither a folder nor a hub id. Check the spelling."
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            return f"'{hub_id}' is no folder, and no model on the hub. Check the name; if it is private, set HF_TOKEN."
    return _refusal(error.__cause__, hub_id, revision) if error.__cause__ else None


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error, however it was wrapped. The Xet client gives it only in its message."""
    if (response := _response(error)) is not None:
        return int(response.status_code)
    stated = re.search(r"HTTP status \w+ error \((\d{3}) ", str(error))
    return int(stated[1]) if stated else None


def reason_of(error: BaseException) -> str:
    """The server's error message, or else the client's, on one line and without the token."""
    words = next(filter(None, (getattr(cause, "server_message", None) for cause in _causes(error))), str(error))
    return without_tokens(" ".join(words.split()), get_token())[:400].rstrip(".")


def retrying(action: Callable[[], Result], is_transient: Callable[[BaseException], bool], progress: Progress) -> Result:
    """Call `action`, and retry after transient errors. huggingface_hub does that for only some requests."""

    def announce(state: tenacity.RetryCallState) -> None:
        cause = "limits the rate of requests" if status_of(_error(state)) == 429 else "failed"
        progress.warn(f"The hub {cause}. Trying again in {state.upcoming_sleep:.0f} s.")

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=_seconds_to_wait,
        before_sleep=announce,
        reraise=True,
    )(action)


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    error = _error(state)
    if status_of(error) != 429:
        return tenacity.wait_exponential(multiplier=2, exp_base=3)(state)
    headers = getattr(_response(error), "headers", {})
    if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
        return min(limit.reset_in_seconds, RATE_WINDOW) + 1
    if (seconds := headers.get("Retry-After", "")).isdecimal():
        return min(int(seconds), RATE_WINDOW) + 1
    return RATE_WINDOW / (ATTEMPTS - 1) + 1  # together these outlast a window


def _error(state: tenacity.RetryCallState) -> BaseException:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None
    return error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _response(error: BaseException) -> Any:
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response for response in responses if response is not None), None)
