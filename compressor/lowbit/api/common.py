"""What the library's functions share."""

import contextlib
import errno
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from lowbit.checkpoint.folder import open_checkpoint
from lowbit.checkpoint.manifest import Manifest, manifest_in
from lowbit.checkpoint.names import ADAPTER_CONFIG, MANIFEST, PathLike
from lowbit.equalize.balance import EqualizedModel
from lowbit.equalize.folds import fits, unrecorded_folds, usable_folds
from lowbit.errors import InputError, ResourceError
from lowbit.hub.locate import look_up_source
from lowbit.models.stored import StoredModel
from lowbit.recipe.schema import byte_size
from lowbit.reporting.progress import Progress
from lowbit.reporting.wording import first_line, some
from lowbit.sources import container_of, open_model
from lowbit.sources.adapter import open_source
from lowbit_kernels import KernelError

DEFAULT_SHARD_SIZE = "2GB"
_REMEDIES = {
    errno.ENOSPC: "Free some space.",
    errno.EDQUOT: "Free some space.",
    errno.EFBIG: "Use a smaller --max-shard-size, or another disk.",
    errno.EACCES: "Check the permissions.",
    errno.EROFS: "Choose a folder that can be written with -o.",
}


@contextlib.contextmanager
def resource_failures() -> Iterator[None]:
    """Report a failing disk, memory or GPU as a ResourceError."""
    try:
        yield
    except OSError as error:
        written = error.filename2 if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else None  # of a copy
        place = f" at {written or error.filename}" if error.filename else ""
        if error.errno == errno.ENAMETOOLONG:
            raise InputError(f"A name is too long{place}. Choose a shorter one.") from error
        remedy = _REMEDIES.get(error.errno or 0, "Check the disk, and run it again.")
        # A failed write names no file. Writes to an output or the hub's cache are explained where they happen.
        scratch = tempfile.gettempdir()
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and Path(written or error.filename or scratch).is_relative_to(
            scratch
        ):
            place, remedy = f"{place}, in the temporary folder {scratch}", "Free some space, or set TMPDIR to another."
        raise ResourceError(f"{error.strerror or first_line(error)}{place}. {remedy}") from error
    except torch.OutOfMemoryError as error:
        raise ResourceError("The GPU ran out of memory. Free it, or hide it with CUDA_VISIBLE_DEVICES=''.") from error
    except (KernelError, torch.AcceleratorError) as error:
        raise ResourceError(f"The GPU failed: {first_line(error)}.") from error
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "allocate memory" not in str(error):
            raise
        raise ResourceError("The machine ran out of memory. Free some, or use a larger one.") from error


def parse_size(size: int | str, option: str = "--max-shard-size") -> int:
    try:
        return byte_size(size)
    except ValueError as error:
        raise InputError(f"{option} {error}") from None


def open_output(folder: Path) -> tuple[StoredModel, Manifest | None]:
    manifest = manifest_in(folder)
    return open_model(open_checkpoint(folder), manifest.pruned_in_place if manifest else ()), manifest


def open_source_of(
    stored: StoredModel, manifest: Manifest | None, source: PathLike, adapter: PathLike | None, progress: Progress
) -> StoredModel:
    """The model that `stored` was made from. A hub source or adapter is taken at the revision that was compressed."""
    records = [manifest.source, manifest.adapter] if manifest else []
    commits = {record.id: record.revision for record in records if record and record.id}
    origin, snapshot = look_up_source(source, None, adapter, progress, commits)
    if snapshot:
        snapshot.fetch_weights()
    original = open_source(origin)
    check_same_model(stored, manifest, original, source)
    return container_of(stored.checkpoint).part_of(original)


def check_no_adapter(stored: StoredModel) -> None:
    if ADAPTER_CONFIG in stored.checkpoint.files:
        raise InputError(
            f"{stored.checkpoint.folder} holds an adapter, which transformers would load on top of the weights. Score "
            "what 'lowbit decompress' makes of the two, or move the adapter to a folder of its own."
        )


def check_same_model(stored: StoredModel, manifest: Manifest | None, original: StoredModel, source: PathLike) -> None:
    original = container_of(stored.checkpoint).part_of(original)
    theirs, ours = ({name: spec.shape for name, spec in model.specs().items()} for model in (original, stored))
    # A tied weight may be stored twice in one and once in the other, and transformers runs no draft block.
    exempt = {name for name in theirs.keys() ^ ours.keys() if re.search("head|embed|predictions.decoder|^mtp", name)}
    if differing := [name for name in theirs | ours if theirs.get(name) != ours.get(name) and name not in exempt]:
        problem = f"{source} is another model: it differs in {some(differing)}. Give the one compressed."
        raise InputError(problem, *adapter_warnings(manifest, original))


def adapter_warnings(manifest: Manifest | None, original: StoredModel | None) -> list[str]:
    """The source may be a merged model, so leaving the adapter out is no error."""
    if not (manifest and manifest.adapter and original) or original.checkpoint.adapter:
        return []
    return [f"An adapter was merged into this model ({manifest.adapter}). If the source lacks it, add --adapter."]


def as_compressed(
    original: StoredModel, stored: StoredModel, manifest: Manifest | None, device: torch.device, progress: Progress
) -> StoredModel:
    """The source that `stored` can be compared with: narrowed and balanced again, if it was then."""
    wide = (f"{name}.weight" for name, matrix in original.matrices.items() if matrix.spec.dtype == torch.float32)
    written = {name: stored.plain[name].spec.dtype for name in wide if stored.is_verbatim(name)}
    original = original.narrowed({name: dtype for name, dtype in written.items() if dtype.itemsize == 2})
    if not (manifest and manifest.equalized):
        return original
    specs = original.specs()
    folds = manifest.folds or usable_folds(unrecorded_folds(original.config, specs), stored.layers.values(), specs)
    levels = manifest.input_levels
    if misfits := [fold.producer for fold in folds if not fits(fold, specs, levels.get(fold.producer))]:
        raise InputError(
            f"{stored.checkpoint.folder / MANIFEST} is damaged (folds: {some(misfits, 1)} does not fit the "
            "model). Fetch it again, or compress again."
        )
    balanced = EqualizedModel.of(original, folds, manifest.dense)
    balanced.input_levels.update(levels)
    balanced.balance(device, progress)
    return balanced
