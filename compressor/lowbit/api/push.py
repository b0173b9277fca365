"""`lowbit.push`."""

import hashlib
from pathlib import Path

from lowbit.api.common import open_output, resource_failures
from lowbit.api.verify import inspect, verify
from lowbit.checkpoint.files import read_text
from lowbit.checkpoint.journal import Receipt
from lowbit.checkpoint.manifest import Manifest, manifest_in
from lowbit.checkpoint.names import (
    CARD,
    GIT_FILES,
    MANIFEST,
    OWN_FILES,
    PathLike,
    absolute,
    is_loaded,
    is_single_file_model,
)
from lowbit.checkpoint.side_files import is_licence, needed_files, without_local_paths
from lowbit.errors import CheckError, InputError, ResourceError
from lowbit.hub.card import LARGEST_CARD, is_edited, model_card, read_card, recipe_of
from lowbit.hub.upload import Repository, check_access, check_card, check_repo_id, upload
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import PushReport, VerifyReport
from lowbit.reporting.wording import some


@resource_failures()
def push(
    model: PathLike,
    repo: str,
    *,
    private: bool = False,
    branch: str | None = None,
    base_model: str | None = None,
    require_gpu: bool = False,
    progress: Progress | None = None,
) -> PushReport:
    """Verify a folder that `compress` wrote, and upload it with a model card. The token is the hub client's."""
    progress = progress or Progress()
    folder = absolute(model)
    manifest = manifest_in(folder)
    if manifest is None or not manifest.layers:
        raise InputError(f"{folder} is no output of 'lowbit compress'. Give such a folder, or use 'hf upload'.")
    adapter = manifest.adapter.id if manifest.adapter else None
    repository = prepare_push(repo, private, branch, base_model or manifest.source.id, progress, adapter)
    verification = verify(folder, require_gpu=require_gpu, progress=progress)
    if not verification.ok:
        raise CheckError("Verification failed, so nothing was uploaded.", *verification.problems, report=verification)
    return push_verified(folder, manifest, repository, base_model, verification, progress)


def prepare_push(
    repo: str, private: bool, branch: str | None, base: str | None, progress: Progress, adapter: str | None
) -> Repository:
    if base:
        check_repo_id(base, "The base model")
    repository = check_access(repo, private, branch, progress)
    for what, hub_id in {"base model": base, "adapter": adapter}.items():
        if hub_id and repository.id.lower() == hub_id.lower() and branch in (None, "main"):
            raise InputError(f"Uploading to {repository.id} would replace the {what}. Use another name, or --branch.")
    return repository


def push_verified(
    folder: Path,
    manifest: Manifest,
    repository: Repository,
    base: str | None,
    verification: VerifyReport,
    progress: Progress,
) -> PushReport:
    files, manifest_sent, withheld = _public_files(folder, manifest)
    card, warnings = _card_to_send(folder, manifest, manifest_sent, repository.id, base or manifest.source.id)
    files[CARD], warnings = card.encode(), warnings + withheld
    progress.published(f"The model is in {folder}, and was not uploaded.")
    try:
        check_card(card, progress)
        commit = upload(repository, files, progress)
    except ResourceError as error:
        raise ResourceError(f"{error} The model is in {folder}. The same command sends only what is missing.") from None
    Receipt(folder).forget()
    if any(map(is_single_file_model, files)) and (others := [*filter(is_single_file_model, commit.untouched)]):
        warnings.append(
            f"{repository.id} still holds {some(others, 10)}, which 'llama-server -hf' may choose if given no type. "
            "Remove any that is of an older model, with 'hf repos delete-files'."
        )
    return PushReport(
        repo=repository.id,
        branch=repository.branch or "main",
        url=commit.url,
        commit=commit.id,
        files=sorted(files),
        removed=commit.removed,
        verification=verification,
        warnings=warnings,
    )


def _public_files(folder: Path, manifest: Manifest) -> tuple[dict[str, Path | bytes], Manifest, list[str]]:
    """The verified files to upload, their manifest, and warnings about the files that are withheld.

    Releases before 0.3 copied every side file, with any local path in it, and named the text that they scored on.
    """
    written = {name: folder / name for name in manifest.files if name not in GIT_FILES}
    known = {*needed_files(written), *manifest.included, *OWN_FILES}
    strays = [
        name
        for name in written
        if not (name in known or is_licence(name) or is_loaded(name) or is_single_file_model(name))
    ]
    files, warnings = without_local_paths({name: path for name, path in written.items() if name not in strays})
    checksums = {name: checksum for name, checksum in manifest.files.items() if name not in strays}
    checksums |= {name: hashlib.sha256(file).hexdigest() for name, file in files.items() if isinstance(file, bytes)}
    public = manifest.with_files(checksums).model_copy(
        update={"quality": manifest.quality and manifest.quality.anonymous()}
    )
    files[MANIFEST] = folder / MANIFEST if public == manifest else public.to_bytes()
    if strays:
        warnings.append(f"Not uploaded, since no loader needs them: {some(strays, 10)}.")
    return files, public, warnings


def _card_to_send(
    folder: Path, manifest: Manifest, public: Manifest, repo: str, base: str | None
) -> tuple[str, list[str]]:
    """The folder's card with the repository's name in it, and warnings about what it lacks."""
    if is_edited(folder, manifest):
        return read_text(folder / CARD, LARGEST_CARD), [f"{CARD} was edited, so it is sent as it is."]
    base_card, warnings = read_card(folder / CARD), []
    if not base:
        warnings.append("The card names no base model, since the source was a local folder. Give --base-model.")
    if "license" not in base_card.metadata:
        warnings.append("The card has no licence, since the source's card states none.")
    config = open_output(folder)[0].config
    return model_card(base_card, recipe_of(folder), public, inspect(folder), config, repo, base), warnings
