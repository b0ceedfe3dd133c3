"""Patches to huggingface_hub, which leave its downloads as they are."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from virtual_gpu.hooks.registry import patch
from virtual_gpu.isolation.notes import tell

_HUB = "Hugging Face Hub"
_WRITES = re.compile(r"(create|upload|preupload|delete|update|move|add|super_squash|permanently_delete|batch)_\w+")
_COMMITS = ("create_commit", "upload_file", "upload_folder", "delete_file", "delete_files", "delete_folder")
_NO_COMMIT = "0" * 40

_skipped_repos: set[str] = set()


@patch
def skip_hub_writes() -> None:
    """No version has a setting that stops uploads and keeps downloads. Each write returns what it would have."""
    module: Any = sys.modules["huggingface_hub.hf_api"]
    for name, method in list(vars(module.HfApi).items()):
        if _WRITES.fullmatch(name):
            setattr(module.HfApi, name, _skipped(module, name, method))
            if hasattr(module, name):  # the functions of the module are methods that were bound when it ran
                setattr(module, name, getattr(module.api, name))


def _skipped(module: Any, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def skip(api: Any, *args: Any, **options: Any) -> Any:
        tell(_HUB)
        given = dict(zip(list(inspect.signature(method).parameters)[1:], args, strict=False)) | options
        result = None
        if name == "create_repo":
            result = module.RepoUrl(_url_of(api, given), endpoint=api.endpoint)
            _skipped_repos.add(result.repo_id)
        elif name in _COMMITS:
            result = _commit(module, api, given)
        if not given.get("run_as_future"):
            return result
        future: Future[Any] = Future()
        future.set_result(result)
        return future

    return skip


def _url_of(api: Any, given: dict[str, Any]) -> str:
    repo, kind = given["repo_id"], given.get("repo_type") or "model"
    if "/" not in repo:
        try:
            repo = api.get_full_repo_name(repo, token=given.get("token"))
        except Exception:  # no token or no network, and which error says so depends on the version
            repo = f"held-back/{repo}"
    return f"{api.endpoint}/{'' if kind == 'model' else f'{kind}s/'}{repo}"


def _commit(module: Any, api: Any, given: dict[str, Any]) -> Any:
    url = _url_of(api, given)
    fields = {
        "commit_url": f"{url}/commit/{_NO_COMMIT}",
        "commit_message": given.get("commit_message") or "",
        "commit_description": given.get("commit_description") or "",
        "oid": _NO_COMMIT,
        "pr_url": f"{url}/discussions/1" if given.get("create_pr") else None,
        "_endpoint": api.endpoint,
    }
    known = module.CommitInfo.__dataclass_fields__
    return module.CommitInfo(**{name: value for name, value in fields.items() if name in known})


@patch
def find_no_card_in_a_skipped_repo() -> None:
    """`push_to_hub` of transformers 4.37 and later reads the card of the repo that it has just asked for."""
    cards: Any = sys.modules["huggingface_hub.repocard"]
    own = cards.hf_hub_download

    def download(repo_id: str, *args: Any, **options: Any) -> Any:
        errors: Any = sys.modules["huggingface_hub.utils"]
        try:
            return own(repo_id, *args, **options)
        except errors.RepositoryNotFoundError as error:
            if repo_id in _skipped_repos:
                raise errors.EntryNotFoundError(f"{repo_id} was held back, so it has no card") from error
            raise

    cards.hf_hub_download = download


@patch
def keep_hub_login() -> None:
    """Versions that renew a browser login may be given a new secret for it, which the overlay would throw away."""
    auth: Any = sys.modules["huggingface_hub.utils._auth"]
    if hasattr(auth, "_refresh_oauth_token_if_needed"):
        auth._refresh_oauth_token_if_needed = lambda token: token
