"""What the hub's failures mean, and which are worth waiting out. Downloads and uploads share this."""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import tenacity
from huggingface_hub import get_token
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from lowbit.reporting.progress import Progress
from lowbit.reporting.wording import without_tokens

ATTEMPTS = 5
RATE_WINDOW = 300  # seconds; the hub counts requests in windows of five minutes
Result = TypeVar("Result")


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error, however it was wrapped. The Xet client gives it only in its message."""
    if (response := _response(error)) is not None:
        return int(response.status_code)
    stated = re.search(r"HTTP status \w+ error \((\d{3}) ", str(error))
    return int(stated[1]) if stated else None


def reason_of(error: BaseException) -> str:
    """The hub's own words where it gave any, on one line and without the token."""
    words = next(filter(None, (getattr(cause, "server_message", None) for cause in _causes(error))), str(error))
    return without_tokens(" ".join(words.split()), get_token())[:400].rstrip(".")


def retrying(action: Callable[[], Result], is_passing: Callable[[BaseException], bool], progress: Progress) -> Result:
    """Repeat through failures that may pass. huggingface_hub does that for only some requests."""

    def announce(state: tenacity.RetryCallState) -> None:
        cause = "limits the rate of requests" if status_of(_error(state)) == 429 else "failed"
        progress.warn(f"The hub {cause}. Trying again in {state.upcoming_sleep:.0f} s.")

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_passing),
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
