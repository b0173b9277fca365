"""`lowbit.push`."""

from pathlib import Path

from lowbit.api.common import manifest_in, resource_failures
from lowbit.api.inspect import inspect
from lowbit.api.verify import verify
from lowbit.checkpoint.files import read_json
from lowbit.checkpoint.locate import PathLike, absolute
from lowbit.checkpoint.manifest import Manifest
from lowbit.checkpoint.names import CARD, CONFIG, MANIFEST
from lowbit.errors import CheckError, InputError, ResourceError
from lowbit.hub.card import write_card
from lowbit.hub.upload import Repository, check_access, check_card, check_repo_id, upload
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import PushReport, VerifyReport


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
    repository = prepare_push(repo, private, branch, base_model or manifest.source.id, progress)
    verification = verify(folder, require_gpu=require_gpu, progress=progress)
    if not verification.ok:
        raise CheckError("Verification failed, so nothing was uploaded.", *verification.problems, report=verification)
    return push_verified(folder, manifest, repository, base_model, verification, progress)


def prepare_push(repo: str, private: bool, branch: str | None, base: str | None, progress: Progress) -> Repository:
    if base:
        check_repo_id(base, "The base model")
    repository = check_access(repo, private, branch, progress)
    if base and repository.id.lower() == base.lower() and branch in (None, "main"):
        raise InputError(f"Uploading to {repository.id} would replace the base model. Use another name, or --branch.")
    return repository


def push_verified(
    folder: Path,
    manifest: Manifest,
    repository: Repository,
    base: str | None,
    verification: VerifyReport,
    progress: Progress,
) -> PushReport:
    base = base or manifest.source.id
    card, warnings = write_card(folder, repository.id, base, manifest, inspect(folder), read_json(folder / CONFIG))
    # Only what lowbit wrote and has just verified is sent. The hub keeps a .gitattributes of its own.
    files: dict[str, Path | bytes] = {n: folder / n for n in (*manifest.files, MANIFEST) if n != ".gitattributes"}
    files[CARD] = card.encode()
    try:
        check_card(card, progress)
        url, commit, removed = upload(repository, files, progress)
    except ResourceError as error:
        advice = f"The model is in {folder}. Run 'lowbit push' on it to send only what is missing."
        raise ResourceError(f"{error} {advice}") from None
    return PushReport(
        repo=repository.id,
        branch=repository.branch or "main",
        url=url,
        commit=commit,
        files=sorted(files),
        removed=removed,
        verification=verification,
        warnings=warnings,
    )
