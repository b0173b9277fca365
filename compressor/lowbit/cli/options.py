"""The arguments and options that commands take."""

from enum import StrEnum
from functools import partial
from typing import Annotated

from typer import Argument, Option


class DeviceName(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


Flag = partial(Option, metavar=" ")  # or the help would show <bool>, as if it took a value
DataOption = partial(Option, rich_help_panel="Data set")
QualityOption = partial(Option, rich_help_panel="Quality")
UploadOption = partial(Option, rich_help_panel="Upload")

Model = Annotated[str, Argument(metavar="MODEL", help="A folder or a hub id.")]
Compressed = Annotated[str, Argument(metavar="DIR", help="A compressed folder or hub id.")]
Folder = Annotated[str, Argument(metavar="DIR", help="A folder that compress wrote.")]
Repo = Annotated[str, Argument(metavar="REPO", help="The hub repository, as owner/name.")]
RecipeName = Annotated[str | None, Argument(metavar="NAME", help="The recipe to print.")]

Recipe = Annotated[
    str | None, Option("--recipe", "-r", metavar="RECIPE", help="A YAML file or a bundled name. Else one is chosen.")
]
NewFolder = Annotated[
    str | None, Option("--output", "-o", metavar="DIR", help="Where to write. Default: ./MODEL-RECIPE.")
]
DenseFolder = Annotated[str, Option("--output", "-o", metavar="OUT", help="Where to write.")]
Outputs = Annotated[list[str] | None, Argument(metavar="DIR", help="Compressed folders or hub ids, from any tool.")]
Recipes = Annotated[
    list[str] | None, Option("--recipe", "-r", metavar="RECIPE", help="A recipe to run. Repeat it for more.")
]
KeptFolder = Annotated[str | None, Option("--output", "-o", metavar="DIR", help="Keep the recipes' outputs in here.")]
SizePlot = Annotated[str | None, Option(metavar="FILE", help="Draw KL against size, as .png, .svg or .pdf.")]
Revision = Annotated[str | None, Option(metavar="REV", help="A hub branch, tag or commit.")]
Adapter = Annotated[str | None, Option(metavar="DIR", help="A LoRA adapter to merge into the source.")]
DryRun = Annotated[bool, Flag("--dry-run", help="Plan and report, but write nothing.")]
Overwrite = Annotated[bool, Flag("--overwrite", help="Replace an earlier lowbit output.")]
Device = Annotated[DeviceName, Option(metavar="NAME", case_sensitive=False, help="Where to compute: auto, cpu, cuda.")]
ShardSize = Annotated[str, Option(metavar="SIZE", help="The largest weight file.")]
Size = Annotated[str | None, Option("--size", metavar="SIZE", help="Choose widths to fit this size, such as 4.5GB.")]
Bits = Annotated[float | None, Option(metavar="X", help="Choose widths with this mean, such as 3.5.")]
Fit = Annotated[str | None, Option(metavar="SIZE", help="Choose widths to run in this memory, such as 24GB.")]
TargetKl = Annotated[float | None, Option(metavar="X", help="Choose the smallest widths within this KL, such as 0.05.")]
FitContext = Annotated[str | None, Option(metavar="N", help="Tokens of KV cache for --fit. Default: 8k.")]
Calibration = Annotated[
    str | None, DataOption(metavar="DATA", help="A file, folder or hub data set. Default: the model writes it.")
]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Spread shards over a Ray cluster, or start a 'local' one.")]

NoVerify = Annotated[bool, Flag("--no-verify", help="Do not read the result back.")]
RequireGpu = Annotated[bool, Flag("--require-gpu", help="Fail with status 3 unless the GPU kernels run.")]
Backend = Annotated[str, Option(metavar="NAME", help="auto, cuda, bitblas, or reference (torch on the CPU).")]
OptionalSource = Annotated[str | None, Option(metavar="MODEL", help="The original, to measure each layer's error.")]
Source = Annotated[str | None, Option(metavar="MODEL", help="The original. Default: the hub model that DIR records.")]
Text = Annotated[
    str | None,
    DataOption(
        "--eval-data", "--text", metavar="DATA", help="A file, folder or hub data set. Default: the source writes it."
    ),
]
Context = Annotated[int | None, Option(metavar="N", help="The most tokens in a sample. Default: 1024 for text.")]
Windows = Annotated[int | None, Option(metavar="N", help="Samples to score. Default: 8 windows of text, or 32 chats.")]
Plot = Annotated[str | None, Option(metavar="FILE", help="Draw each layer's error, as .png, .svg or .pdf.")]
Tasks = Annotated[str | None, Option(metavar="NAMES", help="Comma-separated lm-eval tasks or YAML files to run.")]
Limit = Annotated[int | None, Option(metavar="N", help="The most examples of each task.")]
Save = Annotated[bool, Flag("--save", help="Record the figures in the folder, for its model card.")]
MaxKl = Annotated[str | None, Option(metavar="X", help="Fail with status 1 if the mean KL is higher.")]
Reader = Annotated[
    str | None,
    Option(
        "--for",
        metavar="NAME",
        help="Where it will run: vllm, sglang, transformers, llama.cpp, ollama, mlx or exllamav3.",
    ),
]
Include = Annotated[
    list[str] | None, Option(metavar="GLOB", help="Copy a side file that no loader needs. Repeat it for more.")
]

Gate = Annotated[
    str | None,
    QualityOption(metavar="X", help="Publish nothing past this KL, or 'none'. Default: 2 if a job can ruin the model."),
]
EvalData = Annotated[str | None, QualityOption(metavar="DATA", help="What to measure on. Default: a bundled text.")]
EvalPart = Annotated[str | None, QualityOption(metavar="NAME", help="Chooses a part of --eval-data.")]
CalibrationPart = Annotated[str | None, DataOption(metavar="NAME", help="Chooses a part of --calibration.")]

Subset = Annotated[str | None, DataOption(metavar="NAME", help="A hub data set's configuration.")]
Split = Annotated[str | None, DataOption(metavar="NAME", help="Such as train or test.")]
Column = Annotated[str | None, DataOption(metavar="NAME", help="Where the text or the chat is.")]

Prompt = Annotated[str | None, Option(metavar="TEXT", help="What to answer, or to continue.")]
Images = Annotated[list[str] | None, Option(metavar="FILE", help="A picture to ask about. Repeat it for more.")]
Audio = Annotated[list[str] | None, Option(metavar="FILE", help="A recording to ask about, or to transcribe.")]
NewTokens = Annotated[int, Option(metavar="N", help="The most tokens to write.")]
NoChat = Annotated[bool, Flag("--no-chat", help="Do not apply the chat template.")]
Sample = Annotated[bool, Flag("--sample", help="Sample, by the model's generation config.")]
Temperature = Annotated[float | None, Option(metavar="T", help="Sample at this temperature. 0 is greedy.")]
TopP = Annotated[float | None, Option(metavar="P", help="Sample from the likeliest tokens that add up to P.")]
TopK = Annotated[int | None, Option(metavar="K", help="Sample from the K likeliest tokens.")]
SamplingSeed = Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")]
Batch = Annotated[list[int] | None, Option(metavar="N", help="Requests at once. Repeat it for more sizes. Default: 1.")]
InputLen = Annotated[int, Option(metavar="N", help="Tokens in each prompt.")]
OutputLen = Annotated[int, Option(metavar="N", help="Tokens to generate for each.")]
NoDense = Annotated[bool, Flag("--no-dense", help="Do not time the dense model.")]

PushTo = Annotated[str | None, UploadOption(metavar="REPO", help="Upload the verified result.")]
Private = Annotated[bool, Flag("--private", help="Create the repository private.", rich_help_panel="Upload")]
Branch = Annotated[str | None, UploadOption(metavar="NAME", help="Upload to this branch.")]
BaseModel = Annotated[str | None, UploadOption(metavar="ID", help="A local source's hub id.")]

Json = Annotated[bool, Flag("--json", help="Print one JSON document, errors included.")]
Summary = Annotated[str | None, Option(metavar="FILE", help="Append the result as Markdown, for a CI job page.")]
