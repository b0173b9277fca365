"""The commands, and `dispatch`, which runs one and turns its errors into an exit status.

Each command parses its options, calls the library once, and renders the report.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

import typer

import lowbit
from lowbit.cli import options as o
from lowbit.cli import render
from lowbit.cli.process import INTERRUPTED, outcome
from lowbit.cli.render import Page, Summary
from lowbit.cli.terminal import print_failure, print_json, print_result, progress_display
from lowbit.errors import CheckError, InputError, LowbitError

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 done, 1 a check failed, 2 bad input, 3 the environment failed, 130 interrupted.",
)


def _run(
    call: "partial[Any]",
    page_of: Callable[[Any], Page],
    as_json: bool,
    summary_path: str | None = None,
    output: str | None = None,
) -> None:
    """Call the library with a progress display, print its report, and exit."""
    summary = Summary(summary_path, output, _inputs(call))
    try:
        with progress_display() as progress:
            report = call(progress=progress)
            for warning in report.warnings:
                progress.warn(warning)
    except LowbitError as error:
        summary.add_failure(error)
        raise
    page = page_of(report)
    summary.add_result(page, report)
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        print_result(page)
    raise typer.Exit(0 if report.ok else CheckError.exit_status)


def _inputs(call: "partial[Any]") -> list[str]:
    """The arguments that may name a file or folder."""
    values = (*call.args, *call.keywords.values())
    return [
        item for value in values for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)
    ]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"lowbit {lowbit.__version__}")
        raise typer.Exit


_VERSION = o.Flag("--version", callback=_print_version, is_eager=True, help="Print the version.")


@app.callback()
def _options(version: Annotated[bool, _VERSION] = False) -> None:
    """Compress Hugging Face checkpoints, and check the result on bundled GPU kernels."""


@app.command()
def compress(
    model: o.Model,
    recipe: o.Recipe = None,
    output: o.NewFolder = None,
    size: o.Size = None,
    bits: o.Bits = None,
    fit: o.Fit = None,
    context: o.FitContext = None,
    target_kl: o.TargetKl = None,
    reader: o.Reader = None,
    adapter: o.Adapter = None,
    include: o.Include = None,
    revision: o.Revision = None,
    dry_run: o.DryRun = False,
    overwrite: o.Overwrite = False,
    device: o.Device = o.DeviceName.AUTO,
    no_verify: o.NoVerify = False,
    require_gpu: o.RequireGpu = False,
    max_shard_size: o.ShardSize = "2GB",
    calibration: o.Calibration = None,
    subset: o.Subset = None,
    split: o.Split = None,
    column: o.Column = None,
    max_kl: o.Gate = None,
    eval_data: o.EvalData = None,
    eval_subset: o.EvalPart = None,
    eval_split: o.EvalPart = None,
    eval_column: o.EvalPart = None,
    ray: o.Ray = None,
    push_to_hub: o.PushTo = None,
    private: o.Private = False,
    branch: o.Branch = None,
    base_model: o.BaseModel = None,
    summary: o.Summary = None,
    as_json: o.Json = False,
) -> None:
    """Compress a model, verify the result, and write it to a folder."""
    call = partial(
        lowbit.compress,
        model,
        recipe,
        output,
        revision=revision,
        adapter=adapter,
        dry_run=dry_run,
        overwrite=overwrite,
        device=device,
        verify=not no_verify,
        require_gpu=require_gpu,
        max_shard_size=max_shard_size,
        calibration=calibration,
        subset=subset,
        split=split,
        column=column,
        max_kl=max_kl,
        push_to_hub=push_to_hub,
        private=private,
        branch=branch,
        base_model=base_model,
        ray=ray,
        size=size,
        bits=bits,
        fit=fit,
        target_kl=target_kl,
        context=context,
        eval_data=eval_data,
        eval_subset=eval_subset,
        eval_split=eval_split,
        eval_column=eval_column,
        reader=reader,
        include=include or (),
    )
    _run(call, render.compress, as_json, summary, output)


@app.command()
def verify(
    model: o.Compressed,
    source: o.OptionalSource = None,
    adapter: o.Adapter = None,
    revision: o.Revision = None,
    require_gpu: o.RequireGpu = False,
    backend: o.Backend = "auto",
    summary: o.Summary = None,
    as_json: o.Json = False,
) -> None:
    """Check the files, and run every compressed layer through its GPU kernel."""
    call = partial(
        lowbit.verify,
        model,
        source=source,
        adapter=adapter,
        revision=revision,
        require_gpu=require_gpu,
        backend=backend,
    )
    _run(call, render.verify, as_json, summary)


@app.command()
def inspect(model: o.Model, revision: o.Revision = None, as_json: o.Json = False) -> None:
    """Show a model's formats and size, what is dense, and what loads it."""
    _run(partial(lowbit.inspect, model, revision=revision), render.inspect, as_json)


@app.command()
def decompress(
    model: o.Compressed,
    output: o.DenseFolder,
    revision: o.Revision = None,
    dry_run: o.DryRun = False,
    overwrite: o.Overwrite = False,
    device: o.Device = o.DeviceName.AUTO,
    max_shard_size: o.ShardSize = "2GB",
    as_json: o.Json = False,
) -> None:
    """Write an ordinary dense checkpoint that anything loads."""
    call = partial(
        lowbit.decompress,
        model,
        output,
        revision=revision,
        dry_run=dry_run,
        overwrite=overwrite,
        device=device,
        max_shard_size=max_shard_size,
    )
    _run(call, render.decompress, as_json)


@app.command("eval")
def evaluate(
    model: o.Compressed,
    source: o.Source = None,
    adapter: o.Adapter = None,
    text: o.Text = None,
    subset: o.Subset = None,
    split: o.Split = None,
    column: o.Column = None,
    context: o.Context = None,
    windows: o.Windows = None,
    plot: o.Plot = None,
    tasks: o.Tasks = None,
    limit: o.Limit = None,
    save: o.Save = False,
    max_kl: o.MaxKl = None,
    revision: o.Revision = None,
    device: o.Device = o.DeviceName.AUTO,
    summary: o.Summary = None,
    as_json: o.Json = False,
) -> None:
    """Measure how far a model's outputs are from its source's."""
    call = partial(
        lowbit.evaluate,
        model,
        source,
        adapter=adapter,
        text=text,
        subset=subset,
        split=split,
        column=column,
        context=context,
        windows=windows,
        plot=plot,
        tasks=tasks or (),
        limit=limit,
        save=save,
        max_kl=max_kl,
        revision=revision,
        device=device,
    )
    _run(call, render.evaluate, as_json, summary)


@app.command()
def compare(
    model: o.Model,
    outputs: o.Outputs = None,
    recipe: o.Recipes = None,
    calibration: o.Calibration = None,
    calibration_subset: o.CalibrationPart = None,
    calibration_split: o.CalibrationPart = None,
    calibration_column: o.CalibrationPart = None,
    text: o.Text = None,
    subset: o.Subset = None,
    split: o.Split = None,
    column: o.Column = None,
    context: o.Context = None,
    windows: o.Windows = None,
    plot: o.SizePlot = None,
    output: o.KeptFolder = None,
    reader: o.Reader = None,
    overwrite: o.Overwrite = False,
    revision: o.Revision = None,
    device: o.Device = o.DeviceName.AUTO,
    summary: o.Summary = None,
    as_json: o.Json = False,
) -> None:
    """Put recipes and outputs side by side: size, quality and time."""
    call = partial(
        lowbit.compare,
        model,
        recipe or (),
        outputs or (),
        calibration=calibration,
        calibration_subset=calibration_subset,
        calibration_split=calibration_split,
        calibration_column=calibration_column,
        reader=reader,
        text=text,
        subset=subset,
        split=split,
        column=column,
        context=context,
        windows=windows,
        plot=plot,
        output=output,
        overwrite=overwrite,
        revision=revision,
        device=device,
    )
    _run(call, render.compare, as_json, summary)


@app.command()
def generate(
    model: o.Compressed,
    prompt: o.Prompt = None,
    image: o.Images = None,
    audio: o.Audio = None,
    max_new_tokens: o.NewTokens = 128,
    no_chat: o.NoChat = False,
    sample: o.Sample = False,
    temperature: o.Temperature = None,
    top_p: o.TopP = None,
    top_k: o.TopK = None,
    seed: o.SamplingSeed = None,
    revision: o.Revision = None,
    device: o.Device = o.DeviceName.AUTO,
    as_json: o.Json = False,
) -> None:
    """Write text with a compressed model, on the bundled kernels."""
    with progress_display() as progress:
        stream = None if as_json else progress.stream
        report = lowbit.generate(
            model,
            prompt or "",
            images=image or (),
            audio=audio or (),
            max_new_tokens=max_new_tokens,
            chat=not no_chat,
            sample=sample,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            seed=seed,
            revision=revision,
            device=device,
            stream=stream,
            progress=progress,
        )
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        print()


@app.command()
def bench(
    model: o.Compressed,
    batch: o.Batch = None,
    input_len: o.InputLen = 256,
    output_len: o.OutputLen = 32,
    no_dense: o.NoDense = False,
    revision: o.Revision = None,
    summary: o.Summary = None,
    as_json: o.Json = False,
) -> None:
    """Time generation on this GPU, beside the dense model."""
    call = partial(
        lowbit.bench,
        model,
        batch=batch or 1,
        input_len=input_len,
        output_len=output_len,
        dense=not no_dense,
        revision=revision,
    )
    _run(call, render.bench, as_json, summary)


@app.command()
def push(
    model: o.Folder,
    repo: o.Repo,
    private: o.Private = False,
    branch: o.Branch = None,
    base_model: o.BaseModel = None,
    require_gpu: o.RequireGpu = False,
    summary: o.Summary = None,
    as_json: o.Json = False,
) -> None:
    """Verify a compressed folder, and upload it to the hub with a model card."""
    call = partial(
        lowbit.push, model, repo, private=private, branch=branch, base_model=base_model, require_gpu=require_gpu
    )
    _run(call, render.push, as_json, summary)


@app.command()
def recipes(name: o.RecipeName = None, as_json: o.Json = False) -> None:
    """List the bundled recipes, or print one."""
    if name is None or as_json:
        _run(partial(lambda progress: lowbit.recipes(name)), render.recipe_list, as_json)
    else:
        print(lowbit.recipes(name).recipes[0].text, end="")


def dispatch(arguments: Sequence[str]) -> int:
    as_json = "--json" in arguments
    command = typer.main.get_command(app)
    outcome.reset()
    try:
        try:
            with command.make_context("lowbit", list(arguments) or ["--help"]) as context:
                command.invoke(context)
        finally:
            outcome.has_begun = False  # there is nothing left to clean up
    except typer.Exit as done:
        return done.exit_code
    except (KeyboardInterrupt, Exception) as error:
        if isinstance(error, KeyboardInterrupt) or outcome.is_interrupted:  # a library may have wrapped it
            print_failure("interrupted", INTERRUPTED, [outcome.interruption()], None, as_json)
            return INTERRUPTED
        failure = error if isinstance(error, LowbitError) else _usage_error(error)
        print_failure(failure.kind, failure.exit_status, failure.problems, failure.report, as_json)
        return failure.exit_status
    return 0


def _usage_error(error: Exception) -> InputError:
    """typer's usage error as an InputError. Its class moves between releases, so it is recognised by a method."""
    if not hasattr(error, "format_message"):
        raise error
    context = getattr(error, "ctx", None)
    return InputError(f"{error.format_message()} See '{context.command_path if context else 'lowbit'} --help'.")
