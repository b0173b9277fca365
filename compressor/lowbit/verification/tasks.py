"""Score a model and its source on tasks of lm-eval (EleutherAI's lm-evaluation-harness)."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from lowbit.errors import InputError, ResourceError
from lowbit.models.skeleton import quietly
from lowbit.models.stored import StoredModel
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import TaskScore
from lowbit.reporting.wording import first_line, suggestion, without_tokens
from lowbit.runtime.language import load_tokenizer, stored_generation, writes_text
from lowbit.runtime.lazy_model import LazyModel, in_fastest_dtype, streamed
from lowbit.verification.quality import round_caches
from lowbit.workers import free_memory

_BATCH = 8


class Tasks:
    """Building one finds the tasks and fetches their data, so that a wrong name costs no work."""

    def __init__(self, names: Sequence[str], limit: int | None, source: LazyModel) -> None:
        try:
            from lm_eval.tasks import TaskManager
        except ImportError:
            raise InputError("--tasks needs one of lowbit's extras. Run: pip install 'lowbit[tasks]'") from None
        if not writes_text(source.model):
            raise InputError(f"{type(source.model).__name__} writes no text, which tasks need. Leave out --tasks.")
        self.names, self.limit, self.source = list(names), limit, source.stored
        bundled = [name for name in names if not Path(name).is_file()]
        self.manager = TaskManager(include_defaults=bool(bundled))  # indexing lm-eval's own takes seconds
        if unknown := [name for name in bundled if name not in self.manager.all_tasks]:
            advice = suggestion(unknown[0], self.manager.all_tasks) or " 'lm-eval ls tasks' lists them."
            raise InputError(f"'{unknown[0]}' is no task of lm-eval, and no YAML file.{advice}")
        with _translated_errors():
            self.manager.load(self.names)

    def scores(self, model: StoredModel, device: torch.device, progress: Progress) -> list[TaskScore]:
        progress.start("Running the tasks on the source")
        theirs = self._evaluate(self.source, device)["results"]
        progress.start("Running the tasks")
        ours, scores = self._evaluate(model, device), []
        for task, metrics in ours["results"].items():
            for key, value in metrics.items():  # a metric's key is `name,filter`
                name, _, kind = key.partition(",")
                if kind and not name.endswith("_stderr") and isinstance(value, int | float):
                    error = metrics.get(f"{name}_stderr,{kind}")
                    score = TaskScore(
                        task=task,
                        metric=key.removesuffix(",none"),
                        value=value,
                        source_value=theirs[task][key],
                        error=error if isinstance(error, float) else None,
                        examples=ours["n-samples"].get(task, {}).get("effective"),
                    )
                    scores.append(score)
        return scores

    def _evaluate(self, stored: StoredModel, device: torch.device) -> Any:
        """Both models have the source's tokenizer and generation settings, and stay loaded as far as they fit."""
        import lm_eval
        from lm_eval.models.huggingface import HFLM

        lazy, checkpoint = in_fastest_dtype(stored, device), self.source.checkpoint
        round_caches(lazy)
        lazy.model.generation_config = stored_generation(lazy.model, checkpoint)
        with streamed(lazy, host_bytes=free_memory(device) // 2) as model, _translated_errors():
            harness = HFLM(model, tokenizer=load_tokenizer(checkpoint), batch_size=_BATCH)
            return lm_eval.simple_evaluate(
                harness, tasks=self.names, task_manager=self.manager, limit=self.limit, log_samples=False
            )


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    """What lm-eval prints goes to standard error, which leaves standard output to the result."""
    try:
        with quietly(), contextlib.redirect_stdout(sys.stderr):
            yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except ConnectionError as error:
        raise ResourceError(f"lm-eval cannot fetch a task's data: {without_tokens(first_line(error))}.") from error
    except Exception as error:  # a task's config and code can raise any exception
        raise InputError(f"lm-eval fails ({without_tokens(first_line(error))}). Check the task.") from error
