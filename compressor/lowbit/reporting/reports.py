"""What the library's functions return. `--json` prints the same fields."""

import math
import shlex
from typing import Literal

from pydantic import BaseModel

from lowbit.reporting.wording import count, duration, size

Status = Literal["passed", "failed", "not checked"]
# What an output may say of the text that it was scored on. The names of the user's files are private.
BUNDLED_TEXT, GIVEN_TEXT, RANDOM_TOKENS = "lowbit's bundled text", "the user's own data", "random tokens"
OWN_TEXT = "written by the source model"


class Report(BaseModel, frozen=True):
    ok: bool = True
    warnings: list[str] = []


class Reader(BaseModel, frozen=True):
    """A program that may load the checkpoint, such as vLLM, and whether it does."""

    name: str
    loads: bool
    silently_wrong: bool = False  # it raises no error, and computes something else; `loads` is false
    note: str = ""
    # checked: the reader's own loader took this checkpoint. tested: lowbit's tests load this family and scheme in it.
    evidence: Literal["checked", "tested", "untested"] = "untested"
    command: str = ""  # serves the checkpoint; MODEL stands for its folder or its id on the hub

    def __str__(self) -> str:
        return f"{self.name} ({self.evidence}: {self.note})" if self.note else f"{self.name} ({self.evidence})"

    def command_for(self, model: str) -> str:
        return self.command.replace(" MODEL", " " + shlex.quote(f"./{model}" if model.startswith("-") else model))


class LayerReport(BaseModel, frozen=True):
    name: str
    shape: tuple[int, int]
    bits: int | None = None  # per quantized weight, without scales; None if the weights are not quantized
    format: str
    scheme: str
    error: float | None  # |compressed - source| / |source|


class SchemeUse(BaseModel, frozen=True):
    format: str
    scheme: str
    layers: int
    bits_per_weight: float

    def __str__(self) -> str:
        layers = count(self.layers, "layer")
        return f"{layers}: {self.scheme}; {self.bits_per_weight:.2f} bits per weight ({self.format})"


class DenseGroup(BaseModel, frozen=True):
    reason: str
    names: list[str]
    bytes: int


def _stated(figures: dict[str, float | None]) -> str:
    return ", ".join(form.format(figure) for form, figure in figures.items() if figure is not None)


class Quality(BaseModel, frozen=True):
    """A model beside its source. The figures that its kind has no use for are None."""

    perplexity: float | None = None
    source_perplexity: float | None = None
    kl: float | None = None  # the mean KL(source, model) of a prediction, in nats
    kl_error: float | None = None  # its standard error, from the samples' spread
    kl_99: float | None = None  # the predictions' 99th percentile
    top1_agreement: float | None = None
    same_continuations: float | None = None  # the share of the source's greedy answers that the model writes too
    cosine: float | None = None  # between the two embeddings of a sample
    kept_neighbours: float | None = None  # the share of a sample's nearest that stay so
    rank_correlation: float | None = None  # between the two orders of a query's passages
    text: str
    windows: int  # the number of samples
    context: int  # the tokens in the longest
    unit: str = "windows"

    @property
    def main_figure(self) -> tuple[str, float]:
        named = {"KL": self.kl, "cosine": self.cosine, "rank correlation": self.rank_correlation}
        return next(((name, figure) for name, figure in named.items() if figure is not None), ("KL", math.nan))

    @property
    def extent(self) -> str:
        if self.unit == "windows":
            return f"{self.windows} x {self.context} tokens ({self.text})"
        return f"{count(self.windows, self.unit.removesuffix('s'))} ({self.text})"

    def lines(self) -> list[str]:
        spread = {"standard error {:.4f}": self.kl_error, "99th percentile {:.3f}": self.kl_99}
        main = "{} {:.4f}".format(*self.main_figure) + (f" ({_stated(spread)})" if _stated(spread) else "")
        shares = {"top-1 agreement {:.1%}": self.top1_agreement, "nearest neighbours kept {:.1%}": self.kept_neighbours}
        lines = [
            f"perplexity {self.source_perplexity:,.2f} -> {self.perplexity:,.2f}" if self.perplexity else "",
            ", ".join(filter(None, [main, _stated(shares)])),
            _stated({"{:.0%} of greedy continuations stay the source's": self.same_continuations}),
            f"on {self.extent}",
        ]
        return [line for line in lines if line]

    def anonymous(self) -> "Quality":
        is_public = self.text in (BUNDLED_TEXT, RANDOM_TOKENS, OWN_TEXT)
        return self if is_public else self.model_copy(update={"text": GIVEN_TEXT})


class CacheSize(BaseModel, frozen=True):
    """The memory that one sequence takes in a language model."""

    bytes_per_token: int  # in the layers that attend to the whole context
    window_bytes_per_token: int  # in those that see only the last `window` tokens
    window: int
    state_bytes: int  # in recurrent layers, whatever the length

    def __str__(self) -> str:
        parts = {
            "for each token": self.bytes_per_token,
            f"for each of the last {self.window:,} tokens": self.window_bytes_per_token,
            "of recurrent state": self.state_bytes,
        }
        return ", and ".join(f"{size(number)} {what}" for what, number in parts.items() if number)


class Fit(BaseModel, frozen=True):
    """What a budget of memory leaves room for, beside the weights."""

    context: int
    cache_bytes: int
    reader_bytes: int

    def __str__(self) -> str:
        cache = f"{size(self.cache_bytes)} of cache at {self.context:,} tokens"
        return f"beside the weights, {cache}, and {size(self.reader_bytes)} for the reader"


class TaskScore(BaseModel, frozen=True):
    """One metric of one of lm-eval's tasks."""

    task: str
    metric: str
    value: float
    source_value: float
    error: float | None  # the standard error of `value`
    examples: int | None  # None for a group of tasks

    def __str__(self) -> str:
        error = "" if self.error is None else f" (standard error {self.error:.2g})"
        return f"{self.task}, {self.metric}: {self.source_value:.4g} -> {self.value:.4g}{error}"


class InspectReport(Report, frozen=True):
    """What a checkpoint holds. Sizes count the weight files, and bits count scales and zero points."""

    bytes: int
    weight_files: list[str] = []  # by their names in the folder
    parameters: int
    bits_per_weight: float | None  # of the compressed layers
    bits_per_parameter: float  # of the whole model
    schemes: list[SchemeUse]
    layers: list[LayerReport]
    worst_layers: list[LayerReport]
    dense: list[DenseGroup]
    readers: list[Reader]
    tensor_parallel: list[int]  # GPU counts, up to 8, that vLLM can split it over; empty if that is not known
    cache: CacheSize | None = None  # None if the model is no decoder, or lowbit does not know its layers
    quality: Quality | None = None


class Check(BaseModel, frozen=True):
    status: Status
    detail: str
    problems: list[str] = []


class KernelCheck(Check, frozen=True):
    ran: bool = False  # whether any GPU kernel ran
    backend: str | None = None
    device: str | None = None
    layers: int = 0
    largest_deviation: float | None = None


class SourceCheck(Check, frozen=True):
    mean_error: float | None = None
    errors: dict[str, float] = {}


class VerifyReport(Report, frozen=True):
    """Three separate checks: the files' integrity, the GPU kernels' results, and the error against the source."""

    files: Check
    kernels: KernelCheck
    source: SourceCheck

    @property
    def problems(self) -> list[str]:
        return [*self.files.problems, *self.kernels.problems, *self.source.problems]


class Distillation(BaseModel, frozen=True):
    train: str  # scales, or all
    steps: int
    best_step: int  # the state that was kept; 0 if none was better than the first
    kl_before: float  # on windows that were held out
    kl_after: float
    norms: list[str] = []  # the dense tensors that were trained, and so differ from the source's

    def __str__(self) -> str:
        trained = "all weights" if self.train == "all" else "scales and norms"
        kept = f"the best of {count(self.steps, 'step')} was {self.best_step:,}"
        return f"{trained}; held-out KL {self.kl_before:.4f} -> {self.kl_after:.4f}; {kept}"


class EvaluateReport(Quality, Report, frozen=True):
    max_kl: float | None
    output_errors: dict[str, float] = {}  # by layer; measured for a plot
    tasks: list[TaskScore] = []
    saved: bool = False  # in the model's folder


class Contender(Quality, frozen=True):
    """One of the compressed models in a comparison."""

    name: str
    bytes: int
    seconds: float | None  # to compress it, if that was part of the comparison
    output: str | None  # its folder, unless it was removed


class CompareReport(Report, frozen=True):
    source_bytes: int
    contenders: list[Contender]


class PushReport(Report, frozen=True):
    repo: str
    branch: str
    url: str
    commit: str
    files: list[str]
    removed: list[str]  # files of an earlier model
    verification: VerifyReport


class Match(BaseModel, frozen=True):
    key: str
    pattern: str
    names: list[str]


class Estimate(Report, frozen=True):
    seconds: int
    memory_bytes: int  # at the peak, on the device
    device: str

    def __str__(self) -> str:
        memory = f"{max(self.memory_bytes / 1e9, 0.1):.1f} GB of {'GPU ' * (self.device != 'cpu')}memory"
        return f"about {duration(self.seconds)}, and {memory}"


class RecipeChoice(BaseModel, frozen=True):
    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}, since {self.reason}"


class CompressReport(InspectReport, frozen=True):
    output: str
    dry_run: bool
    damaging: bool  # the recipe is expected to ruin this model, or the default limits find that it has
    source_bytes: int
    folder_bytes: int  # of every file, which is what --size limits; in a dry run, at most this
    matches: list[Match]
    left_out: list[str]  # files of the source that were not copied
    verification: VerifyReport | None
    quality_command: str | None  # the command that measures quality, if this job did not
    resumed: str | None  # what was reused from an unfinished run
    pushed: PushReport | None = None
    distillation: Distillation | None = None
    estimate: Estimate | None = None  # in a dry run
    fit: Fit | None = None  # with --fit
    chosen_recipe: RecipeChoice | None = None  # if none was given


class DecompressReport(Report, frozen=True):
    output: str
    dry_run: bool
    source_bytes: int
    bytes: int
    layers: int
    left_out: list[str]  # files that were not copied


class GenerateReport(Report, frozen=True):
    text: str
    token_ids: list[int]
    prompt_tokens: int
    seconds: float  # with any compiling of kernels
    path: str  # "graph" if CUDA graphs were replayed, or else "plain"
    sampling: dict[str, int | float] | None = None  # temperature, top_p, top_k and seed; None if greedy


class Timing(BaseModel, frozen=True):
    batch: int
    seconds: float  # for a whole request
    tokens_per_second: float  # counts generated tokens only
    peak_bytes: int


class Speed(BaseModel, frozen=True):
    path: str
    weight_bytes: int
    timings: list[Timing]


class BenchReport(Report, frozen=True):
    device: str
    input_len: int
    output_len: int
    compressed: Speed
    dense: Speed | None


class BundledRecipe(BaseModel, frozen=True):
    name: str
    description: str
    text: str
    runs_in: str


class RecipesReport(Report, frozen=True):
    recipes: list[BundledRecipe]
