"""Check, without writing to the Hub, whether a push to a repo is possible and permitted."""

from dataclasses import dataclass
from typing import Any

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from toxprune_surgery.checkpoint.hub_errors import LOGIN_HINT
from toxprune_surgery.utils.errors import ToxPruneError, UsageError

# The Hub creates this file in every repo, and appends to it when large files are uploaded.
GITATTRIBUTES_FILE = ".gitattributes"
_DOCUMENT_SUFFIXES = (".md", ".pdf", ".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")
_NOTICE_PREFIXES = ("license", "licence", "notice", GITATTRIBUTES_FILE)
_WRITE_LOGIN_HINT = f"{LOGIN_HINT}, with a token that has write permission"


@dataclass(frozen=True)
class TargetRepo:
    """The state of the destination repo before the push."""

    repo_id: str
    private: bool
    head_commit: str | None  # None while the repo does not exist
    files: dict[str, RepoFile]
    gated: bool = False

    def check_no_model_files(self) -> None:
        """Raise if the repo has weights, or a tokenizer or config that could shadow the pushed files."""
        model_files = [
            path
            for path in sorted(self.files)
            if not (path.lower().endswith(_DOCUMENT_SUFFIXES) or path.lower().startswith(_NOTICE_PREFIXES))
        ]
        if model_files:
            largest_file = max(model_files, key=lambda path: self.files[path].size)
            raise ToxPruneError(
                f"{self.repo_id} already contains model files, such as {largest_file!r}. "
                "Pass --replace to delete them in the same commit (a GGUF model replaces only its own "
                "quantization), or name another repo."
            )


def create_client() -> HfApi:
    token = get_token()
    if token is None:
        raise ToxPruneError(f"No Hugging Face token was found. {_WRITE_LOGIN_HINT}.")
    return HfApi(token=token, library_name="toxprune")


def resolve_repo_id(api: HfApi, repo: str) -> str:
    """Return NAMESPACE/NAME for a repo id, a repo URL, or a bare name in the user's namespace."""
    repo = repo.removeprefix(f"{api.endpoint}/").removesuffix("/")
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise UsageError(f"{repo!r} is not a Hub repo id. Write it as NAMESPACE/NAME.") from error
    return repo if "/" in repo else f"{api.whoami(cache=True)['name']}/{repo}"


def inspect_target(api: HfApi, repo: str, *, public: bool) -> TargetRepo:
    try:
        info = api.model_info(repo, expand=["sha", "private", "gated"])
    except GatedRepoError:
        raise
    except RepositoryNotFoundError:
        _check_create_permission(api.whoami(cache=True), repo.split("/")[0])
        return TargetRepo(repo, not public, None, {})
    api.auth_check(repo, write=True)
    if public and info.private:
        raise ToxPruneError(
            f"{repo} exists and is private, and making it public would publish its history too. "
            "Drop --public, or change the visibility in the repo's settings."
        )
    # Use `info.id`, because a renamed repo's old id redirects to it.
    return TargetRepo(
        info.id, bool(info.private), info.sha, list_files(api, repo, info.sha), bool(info.gated)
    )


def list_files(api: HfApi, repo: str, revision: str | None) -> dict[str, RepoFile]:
    tree = api.list_repo_tree(repo, recursive=True, revision=revision)
    return {file.path: file for file in tree if isinstance(file, RepoFile)}


def _check_create_permission(user: dict[str, Any], namespace: str) -> None:
    """Raise if the `whoami` response rules out creating a repo in `namespace`. The Hub checks the rest."""
    token = user.get("auth", {}).get("accessToken", {})
    roles = {org["name"].lower(): org.get("roleInOrg") for org in user.get("orgs", [])}
    roles[user["name"].lower()] = "admin"
    if token.get("role") == "read":
        raise ToxPruneError(f"The Hugging Face token is read-only. {_WRITE_LOGIN_HINT}.")
    if roles.get(namespace.lower(), "read") == "read":
        raise ToxPruneError(
            f"The account {user['name']} may not create repos in {namespace}. "
            f"Push to {user['name']}/NAME, or ask for write access."
        )
    if "fineGrained" in token and not any(
        permission.startswith("repo.") and permission.endswith("write")
        for scope in token["fineGrained"].get("scoped", [])
        if scope["entity"].get("name", namespace).lower() == namespace.lower()
        for permission in scope["permissions"]
    ):
        raise ToxPruneError(
            f"The Hugging Face token has no write permission in {namespace}. {_WRITE_LOGIN_HINT} there."
        )
