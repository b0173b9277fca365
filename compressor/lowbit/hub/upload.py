"""Replace a repository's model in one commit, so that it never shows half of one."""

import contextlib
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import tenacity
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token, is_offline_mode
from huggingface_hub.utils import get_session, hf_raise_for_status, validate_repo_id  # type: ignore[attr-defined]

from lowbit.checkpoint.manifest import read_manifest
from lowbit.checkpoint.names import BITBLAS_CONFIG, MANIFEST, is_loaded, is_weights
from lowbit.errors import InputError, LowbitError, ResourceError
from lowbit.reporting.progress import Progress
from lowbit.reporting.wording import without_tokens

ATTEMPTS = 5
Result = TypeVar("Result")


@dataclass(frozen=True)
class Repository:
    id: str  # owner/name
    private: bool
    branch: str | None


def check_repo_id(repo: str, option: str) -> None:
    try:
        validate_repo_id(repo)
    except errors.HFValidationError:
        raise InputError(f"{option} '{repo}' is no repository id. Write it like owner/name.") from None


def check_access(repo: str, private: bool, branch: str | None, progress: Progress) -> Repository:
    """Find out, without changing anything, whether the upload would be allowed."""
    check_repo_id(repo, "The destination")
    if not get_token():
        raise InputError("Uploading needs a token with write access. Set HF_TOKEN, or run 'hf auth login'.")
    progress.start("Checking access to the hub")
    api = HfApi()

    def check() -> Repository:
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
        return Repository(full, private, branch)

    return _with_retries(check, repo, progress)


def upload(repository: Repository, files: Mapping[str, Path | bytes], progress: Progress) -> tuple[str, str, list[str]]:
    """The repository's address, the commit, and the stale files that were removed.

    Large files go up first, each once: the hub says which it has. Only the final commit makes any visible.
    """
    api, repo, branch = HfApi(), repository.id, repository.branch

    def prepare() -> tuple[str, list[str]]:
        url = api.create_repo(repo, private=repository.private or None, exist_ok=True)
        if branch:
            api.create_branch(repo, branch=branch, exist_ok=True)
        return str(url), _stale_files(api, repository, set(files))

    url, stale = _with_retries(prepare, repo, progress)
    sizes = {name: len(file) if isinstance(file, bytes) else file.stat().st_size for name, file in files.items()}
    progress.start("Uploading", sum(sizes.values()))
    additions = {name: CommitOperationAdd(name, file) for name, file in files.items()}
    for name in sorted(files, key=is_weights):
        if is_weights(name):
            send = partial(api.preupload_lfs_files, repo, [additions[name]], revision=branch, free_memory=False)
            _with_retries(send, repo, progress)
        progress.advance(sizes[name])

    def commit() -> str:
        present = set(api.list_repo_files(repo, revision=branch))  # an earlier attempt may have succeeded
        operations: list[Any] = [*additions.values(), *(CommitOperationDelete(n) for n in stale if n in present)]
        return str(api.create_commit(repo, operations, commit_message="Upload with lowbit", revision=branch).oid)

    return url, _with_retries(commit, repo, progress), stale


def check_card(card: str, progress: Progress) -> None:
    """Ask the hub about the metadata before any weights are sent."""
    # Not RepoCard.validate, which in some releases ignores HF_ENDPOINT.
    url, body = f"{HfApi().endpoint}/api/validate-yaml", {"repoType": "model", "content": card}

    def ask() -> None:
        response = get_session().post(url, json=body)
        if response.status_code == 400:
            raise ValueError(response.text)
        hf_raise_for_status(response)

    _with_retries(ask, "the hub", progress)


def _may_create(account: Mapping[str, Any], owner: str) -> bool:
    token = account.get("auth", {}).get("accessToken", {})
    if token.get("role") == "fineGrained":
        scopes = token.get("fineGrained", {}).get("scoped", [])
        writable = [scope["entity"].get("name", "") for scope in scopes if "repo.write" in scope["permissions"]]
        return owner.lower() in map(str.lower, writable)
    owners = [account["name"], *(org["name"] for org in account.get("orgs", []) if org.get("roleInOrg") != "read")]
    return token.get("role") != "read" and owner.lower() in map(str.lower, owners)


def _stale_files(api: HfApi, repository: Repository, new: set[str]) -> list[str]:
    """What a loader could mix with the new model, and what an earlier lowbit upload put there. Other files stay."""
    present = set(api.list_repo_files(repository.id, revision=repository.branch))
    earlier = {BITBLAS_CONFIG}
    if MANIFEST in present:
        with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(InputError):
            path = api.hf_hub_download(repository.id, MANIFEST, revision=repository.branch, cache_dir=scratch)
            earlier |= read_manifest(Path(str(path))).files.keys()
    return sorted(name for name in present - new - {".gitattributes"} if is_loaded(name) or name in earlier)


def _denied(repo: str) -> InputError:
    return InputError(f"The token may not write to {repo}. Use one with write access, and check the owner's name.")


def _with_retries(action: Callable[[], Result], repo: str, progress: Progress) -> Result:
    """Repeat through server errors and broken connections. huggingface_hub does that for only some requests."""

    def attempt() -> Result:
        try:
            return action()
        except LowbitError:
            raise
        except Exception as error:  # the HTTP library's own classes differ between releases
            raise _explained(error, repo) from None

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, ResourceError) and not is_offline_mode()),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_exponential(multiplier=2, exp_base=3),
        before_sleep=lambda state: progress.warn(f"The hub failed. Trying again in {state.upcoming_sleep:.0f} s."),
        reraise=True,
    )(attempt)


def _explained(error: Exception, repo: str) -> LowbitError:
    """No message carries the token."""
    status, detail = _status(error), without_tokens(" ".join(str(error).split()), get_token())
    if status == 401:
        return InputError("The hub rejects the token. Set a valid HF_TOKEN, or run 'hf auth login'.")
    if status == 403:
        return _denied(repo)
    if isinstance(error, ValueError) or status in (400, 404, 422):
        return InputError(f"The hub refuses the upload: {detail:.400}")
    return ResourceError(f"The hub failed: {detail:.200}. The repository's model is unchanged.")


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, however it was wrapped."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)
