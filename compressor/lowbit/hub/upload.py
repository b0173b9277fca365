"""Replace a repository's model in one commit, so that it never shows half of one."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.utils import get_session, hf_raise_for_status, validate_repo_id  # type: ignore[attr-defined]

from lowbit.checkpoint.manifest import read_manifest
from lowbit.checkpoint.names import BITBLAS_CONFIG, MANIFEST, is_loaded, is_weights
from lowbit.errors import InputError, LowbitError, ResourceError
from lowbit.reporting.progress import Progress
from lowbit.reporting.wording import first_line, without_tokens

PAUSES = (2, 5, 15, 45)  # seconds before each further attempt
Result = TypeVar("Result")


@dataclass(frozen=True)
class Target:
    repo: str  # with its owner
    private: bool
    branch: str | None


def check_repo_id(repo: str, option: str) -> None:
    try:
        validate_repo_id(repo)
    except errors.HFValidationError:
        raise InputError(f"{option} '{repo}' is no repository id. Write it like owner/name.") from None


def check_access(repo: str, private: bool, branch: str | None, progress: Progress) -> Target:
    """Find out, without changing anything, whether the upload would be allowed."""
    check_repo_id(repo, "The destination")
    if not get_token():
        raise InputError("Uploading needs a token with write access. Set HF_TOKEN, or run 'hf auth login'.")
    progress.start("Checking access to the hub")
    api = HfApi()

    def check() -> Target:
        account = api.whoami()
        full = repo if "/" in repo else f"{account['name']}/{repo}"
        try:
            exposed = not api.repo_info(full).private
        except errors.RepositoryNotFoundError:
            if not _may_create(account, full.partition("/")[0]):
                raise _denied(full) from None
        else:
            api.auth_check(full, write=True)
            if private and exposed:
                raise InputError(f"{full} exists and is public, but --private was given. Make it private first.")
        return Target(full, private, branch)

    return _persistently(check, repo, progress)


def upload(target: Target, files: Mapping[str, Path | bytes], progress: Progress) -> tuple[str, str, list[str]]:
    """The repository's address, the commit, and the stale files that were removed.

    Large files go up first, each once: the hub says which it has. Only the final commit makes any visible.
    """
    api, repo, branch = HfApi(), target.repo, target.branch

    def prepare() -> tuple[str, list[str]]:
        url = api.create_repo(repo, private=target.private or None, exist_ok=True)
        if branch:
            api.create_branch(repo, branch=branch, exist_ok=True)
        return str(url), _stale_files(api, target, set(files))

    url, stale = _persistently(prepare, repo, progress)
    sizes = {name: len(file) if isinstance(file, bytes) else file.stat().st_size for name, file in files.items()}
    progress.start("Uploading", sum(sizes.values()))
    additions = {name: CommitOperationAdd(name, file) for name, file in files.items()}
    for name in sorted(files, key=is_weights):
        if is_weights(name):
            _persistently(
                partial(api.preupload_lfs_files, repo, [additions[name]], revision=branch, free_memory=False),
                repo,
                progress,
            )
        progress.advance(sizes[name])

    def commit() -> str:
        present = set(api.list_repo_files(repo, revision=branch))  # an attempt may have landed unanswered
        operations: list[Any] = [
            *additions.values(),
            *(CommitOperationDelete(name) for name in stale if name in present),
        ]
        return str(api.create_commit(repo, operations, commit_message="Upload with lowbit", revision=branch).oid)

    return url, _persistently(commit, repo, progress), stale


def check_card(card: str, progress: Progress) -> None:
    """Ask the hub about the metadata before any weights are sent."""
    # Not RepoCard.validate, which in some releases ignores HF_ENDPOINT.
    url, body = f"{HfApi().endpoint}/api/validate-yaml", {"repoType": "model", "content": card}

    def ask() -> None:
        response = get_session().post(url, json=body)
        if response.status_code == 400:
            raise ValueError(response.text)
        hf_raise_for_status(response)

    _persistently(ask, "the hub", progress)


def _may_create(account: Mapping[str, Any], owner: str) -> bool:
    token = account.get("auth", {}).get("accessToken", {})
    if token.get("role") == "fineGrained":
        scopes = token.get("fineGrained", {}).get("scoped", [])
        return any(
            s["entity"].get("name", "").lower() == owner.lower() and "repo.write" in s["permissions"] for s in scopes
        )
    owners = [account["name"], *(org["name"] for org in account.get("orgs", []) if org.get("roleInOrg") != "read")]
    return token.get("role") != "read" and owner.lower() in map(str.lower, owners)


def _stale_files(api: HfApi, target: Target, new: set[str]) -> list[str]:
    """What a loader could mix with the new model, and what an earlier lowbit upload put there. Other files stay."""
    present = set(api.list_repo_files(target.repo, revision=target.branch))
    earlier = {BITBLAS_CONFIG}
    if MANIFEST in present:
        with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(InputError):
            path = api.hf_hub_download(target.repo, MANIFEST, revision=target.branch, cache_dir=scratch)
            earlier |= read_manifest(Path(str(path))).files.keys()
    return sorted(name for name in present - new - {".gitattributes"} if is_loaded(name) or name in earlier)


def _denied(repo: str) -> InputError:
    return InputError(f"The token may not write to {repo}. Use one with write access, and check the owner's name.")


def _persistently(action: Callable[[], Result], repo: str, progress: Progress) -> Result:
    """Repeat through server errors and broken connections. No message carries the token."""
    pauses = iter(PAUSES)
    while True:
        try:
            return action()
        except LowbitError:
            raise
        except Exception as error:  # the HTTP library's own classes differ between releases
            status, reason = _status(error), without_tokens(first_line(error), get_token())
            if status == 401:
                raise InputError("The hub rejects the token. Set a valid HF_TOKEN, or run 'hf auth login'.") from None
            if status == 403:
                raise _denied(repo) from None
            if isinstance(error, ValueError) or status in (400, 404, 422):
                detail = without_tokens(" ".join(str(error).split()), get_token())
                raise InputError(f"The hub refuses the upload: {detail:.400}") from None
            if isinstance(error, errors.OfflineModeIsEnabled) or (pause := next(pauses, None)) is None:
                raise ResourceError(f"The hub failed: {reason}. The repository's model is unchanged.") from None
        progress.warn(f"The hub failed ({reason}). Trying again in {pause} s.")
        time.sleep(pause)


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, however it was wrapped."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)
