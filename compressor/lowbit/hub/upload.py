"""Upload a model in one commit, so that the repository never shows half of one."""

import contextlib
import json
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token, is_offline_mode
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, validate_repo_id  # type: ignore[attr-defined]

from lowbit.checkpoint.manifest import read_manifest
from lowbit.checkpoint.names import (
    BITBLAS_CONFIG,
    GIT_FILES,
    MANIFEST,
    is_loaded,
    is_single_file_model,
    is_weights,
    type_tag,
)
from lowbit.errors import InputError, LowbitError, ResourceError
from lowbit.hub.download import Result, reason_of, retrying, status_of
from lowbit.reporting.progress import Progress
from lowbit.reporting.wording import size, some

LARGEST_FILE = 500 * 10**9
_STORAGE = re.compile(r"storage|quota", re.IGNORECASE)


@dataclass(frozen=True)
class Repository:
    id: str  # owner/name
    private: bool
    branch: str | None


@dataclass(frozen=True)
class Commit:
    url: str  # of the repository
    id: str
    removed: list[str]
    untouched: list[str]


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
            is_public = not api.repo_info(full).private
        except errors.RepositoryNotFoundError:
            if not _may_create(account, full.partition("/")[0]):
                raise _denied(full) from None
        else:
            api.auth_check(full, write=True)
            if private and is_public:
                raise InputError(f"{full} exists and is public, but --private was given. Make it private first.")
        return Repository(full, private, branch)

    return _with_retries(check, repo, progress)


def upload(repository: Repository, files: Mapping[str, Path | bytes], progress: Progress) -> Commit:
    """Large files are sent first, unless the hub has them already. Only the final commit makes any visible."""
    api, repo, branch = HfApi(), repository.id, repository.branch
    sizes = {name: len(file) if isinstance(file, bytes) else file.stat().st_size for name, file in files.items()}
    if large := [name for name in files if sizes[name] > LARGEST_FILE]:
        remedy = "Compress with a smaller --max-shard-size"
        if is_single_file_model(large[0]):
            remedy = "Split it with 'llama-gguf-split', and send the parts with 'hf upload'"
        raise InputError(f"{large[0]} is past the hub's limit of {size(LARGEST_FILE)} for a file. {remedy}.")

    def prepare() -> tuple[str, set[str], list[str]]:
        url = api.create_repo(repo, private=repository.private or None, exist_ok=True)
        if branch:
            api.create_branch(repo, branch=branch, exist_ok=True)
        present = set(api.list_repo_files(repo, revision=branch))
        return str(url), present, _stale_files(api, repository, present, set(files))

    url, present, stale = _with_retries(prepare, repo, progress)
    progress.start("Uploading", sum(sizes.values()))
    additions = {name: CommitOperationAdd(name, file) for name, file in files.items()}
    batches = [[name for name in files if not is_weights(name)], *([name] for name in files if is_weights(name))]
    for batch in batches:
        _with_retries(partial(_send, api, repository, [additions[name] for name in batch]), repo, progress)
        if ignored := [name for name in batch if getattr(additions[name], "_should_ignore", False)]:
            raise InputError(f"The .gitignore of {repo} would leave out {some(ignored)}. Remove those lines from it.")
        progress.advance(sum(sizes[name] for name in batch))

    def commit() -> str:
        present = set(api.list_repo_files(repo, revision=branch))  # an earlier attempt may have succeeded
        operations: list[Any] = [*additions.values(), *(CommitOperationDelete(n) for n in stale if n in present)]
        return str(api.create_commit(repo, operations, commit_message="Upload with lowbit", revision=branch).oid)

    progress.published(f"The upload's commit was under way, so {repo} holds either all of the model or none of it.")
    commit_id = _with_retries(commit, repo, progress)
    progress.published(f"The model was uploaded to {repo}.")
    return Commit(url, commit_id, stale, sorted(present - {*files, *stale}))


def _send(api: HfApi, repository: Repository, additions: list[CommitOperationAdd]) -> None:
    try:
        api.preupload_lfs_files(repository.id, additions, revision=repository.branch, free_memory=False)
    except Exception as error:
        if "xet-write-token" in str(error):  # the Xet client drops the hub's reason and its RateLimit header
            revision = quote(repository.branch or "main", safe="")
            url = f"{api.endpoint}/api/models/{repository.id}/xet-write-token/{revision}"
            hf_raise_for_status(get_session().get(url, headers=build_hf_headers()))
        raise


def check_card(card: str, progress: Progress) -> None:
    """Have the hub validate the card's metadata, before any weights are sent."""
    # Not RepoCard.validate, which in some releases ignores HF_ENDPOINT, and sends no token.
    url, body = f"{HfApi().endpoint}/api/validate-yaml", {"repoType": "model", "content": card}

    def ask() -> None:
        hf_raise_for_status(get_session().post(url, json=body, headers=build_hf_headers()))

    _with_retries(ask, "the hub", progress)


def _may_create(account: Mapping[str, Any], owner: str) -> bool:
    token = account.get("auth", {}).get("accessToken", {})
    if token.get("role") == "fineGrained":
        scopes = token.get("fineGrained", {}).get("scoped", [])
        writable = [scope["entity"].get("name", "") for scope in scopes if "repo.write" in scope["permissions"]]
        return owner.lower() in map(str.lower, writable)
    owners = [account["name"], *(org["name"] for org in account.get("orgs", []) if org.get("roleInOrg") != "read")]
    return token.get("role") != "read" and owner.lower() in map(str.lower, owners)


def _stale_files(api: HfApi, repository: Repository, present: set[str], new: set[str]) -> list[str]:
    """The files to delete: weights that a loader could take for the new ones, and an earlier lowbit upload's files.

    GGUFs of several types share a repository, so a new one replaces only that of its own type.
    """
    earlier = {BITBLAS_CONFIG}
    if MANIFEST in present:
        with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(InputError):
            path = api.hf_hub_download(repository.id, MANIFEST, revision=repository.branch, cache_dir=scratch)
            earlier |= read_manifest(Path(str(path))).files.keys()
    tags = {*filter(None, map(type_tag, new))}

    def is_stale(name: str) -> bool:
        if tags and (tag := type_tag(name)):
            return tag in tags and "/" not in name
        return is_loaded(name) or name in earlier

    return sorted(filter(is_stale, present - new - {*GIT_FILES}))


def _denied(repo: str) -> InputError:
    return InputError(f"The token may not write to {repo}. Use one with write access, and check the owner's name.")


def _with_retries(action: Callable[[], Result], repo: str, progress: Progress) -> Result:
    try:
        return retrying(action, _is_transient, progress)
    except LowbitError:
        raise
    except Exception as error:  # the HTTP library's own classes differ between releases
        raise _translated_error(error, repo) from None


def _is_transient(error: BaseException) -> bool:
    """A server error, a rate limit or a broken connection."""
    if isinstance(error, LowbitError) or not isinstance(error, Exception) or is_offline_mode():
        return False
    if status := status_of(error):
        return status >= 500 or status in (408, 409, 412, 429)  # 409 and 412: another commit got in between
    return not _is_refusal(error)


def _is_refusal(error: BaseException) -> bool:
    """Whether the client rejected the request. Its ValueError also covers a proxy's error page, which is not JSON."""
    return isinstance(error, ValueError) and not isinstance(error, json.JSONDecodeError)


def _translated_error(error: Exception, repo: str) -> LowbitError:
    status, reason = status_of(error), reason_of(error)
    if status == 401:
        return InputError("The hub rejects the token. Set a valid HF_TOKEN, or run 'hf auth login'.")
    if status == 402 or (status in (403, None) and _STORAGE.search(reason) and not _is_transient(error)):
        return ResourceError(
            f"The hub's plan does not allow this upload to {repo}: {reason}. Free some storage, or change the plan."
        )
    if status == 403:
        return InputError(f"{_denied(repo)} The hub says: {reason}.")
    if not _is_transient(error) and not is_offline_mode():
        return InputError(f"The hub refuses the upload: {reason}.")
    return ResourceError(f"The hub {'still limits the rate of requests' if status == 429 else 'failed'}: {reason}.")
