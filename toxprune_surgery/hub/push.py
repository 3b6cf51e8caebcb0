"""Publish a pruned model on the Hub in one atomic commit."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from toxprune_surgery.checkpoint.audit_record import AUDIT_RECORD_NAME
from toxprune_surgery.checkpoint.auxiliary_files import read_card
from toxprune_surgery.checkpoint.gguf.file_names import is_gguf_name, is_same_quantization
from toxprune_surgery.checkpoint.gguf.modelfile import HUB_SETTINGS_NAMES
from toxprune_surgery.checkpoint.hub_errors import wrap_hub_errors
from toxprune_surgery.checkpoint.manifest import MANIFEST_NAME, Manifest
from toxprune_surgery.hub.commit import commit_files, find_copyable_files, find_identical_files
from toxprune_surgery.hub.options import PushOptions
from toxprune_surgery.hub.preflight import check_gating_preserved, require_passed_audit, validate_card
from toxprune_surgery.hub.target import (
    GITATTRIBUTES_FILE,
    TargetRepo,
    create_client,
    inspect_target,
    list_files,
    resolve_repo_id,
)
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.options import spread_options
from toxprune_surgery.utils.progress import Progress, ignore_progress
from toxprune_surgery.verification.options import VerificationLevel
from toxprune_surgery.verification.verify import verify


@dataclass(frozen=True)
class PushResult:
    """The result of `push`: the repo, its head commit, and the files that changed."""

    repo: str
    url: str
    private: bool
    commit: str | None
    # The four lists are empty if the repo already contained this model.
    uploaded: list[str] = field(default_factory=list)
    copied: list[str] = field(default_factory=list)  # from the source repo, on the server
    overwritten: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    kept: list[str] = field(
        default_factory=list
    )  # other GGUF files, which a push of a GGUF model never deletes

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@spread_options
def check_destination(repo: str, *, push_options: PushOptions) -> None:
    """Raise if a push to `repo` would fail: invalid token, no write permission or existing model files."""
    _, target = _resolve_target(repo, push_options.public)
    if not push_options.replace:
        target.check_no_model_files()


@spread_options
def push(
    folder: str | Path, repo: str, *, push_options: PushOptions, progress: Progress = ignore_progress
) -> PushResult:
    """Verify a pruned checkpoint's files and upload them to the Hub in one commit.

    An output whose recorded audit failed raises `CheckFailed`.

    Args:
        folder: An output directory of `prune`.
        repo: NAMESPACE/NAME, a repo URL, or a bare name in your own namespace.
        progress: Progress callback. The default displays nothing.
        **options: The options of `toxprune push --help`, with `_` for `-`.

    >>> push("my-model-pruned", "me/clean").private
    True
    """
    model_directory = Path(folder).expanduser()
    verify(model_directory, level=VerificationLevel.FILES, progress=progress).require()
    manifest = Manifest.read(model_directory)
    require_passed_audit(model_directory)
    unhashed_names = [
        name for name in (MANIFEST_NAME, AUDIT_RECORD_NAME) if (model_directory / name).exists()
    ]
    file_names = sorted([*manifest.files, *unhashed_names])
    card = read_card(model_directory)
    api, target = _resolve_target(repo, push_options.public)
    repo, url = target.repo_id, f"{api.endpoint}/{target.repo_id}"

    with wrap_hub_errors(repo), progress("Comparing with the Hub"):
        identical_files = find_identical_files(model_directory, file_names, target.files)
        changed_files = [name for name in file_names if name not in identical_files]
        kept_files = _find_other_gguf_files(target, file_names) if manifest.gguf else []
        retained_files = {
            *file_names,
            *kept_files,
            GITATTRIBUTES_FILE,
            *(HUB_SETTINGS_NAMES if manifest.gguf else ()),
        }
        stale_files = sorted(target.files.keys() - retained_files) if push_options.replace else []
        if not changed_files and not stale_files:
            return PushResult(repo, url, target.private, target.head_commit)
        if not push_options.replace:
            target.check_no_model_files()
        check_gating_preserved(api, target, manifest.source_id, card)
        if manifest.origin:
            check_gating_preserved(api, target, manifest.origin.source_id, card)
        validate_card(api, card)
        copies = [
            name for name in find_copyable_files(api, model_directory, manifest) if name in changed_files
        ]
    with _show_upload_progress(f"Pushing to {repo}", progress):
        commit_hash, copied = commit_files(
            api, target, model_directory, manifest, names=changed_files, copies=copies, deletions=stale_files
        )
    with wrap_hub_errors(repo):
        committed_files = list_files(api, repo, commit_hash)
    if missing_files := [name for name in file_names if name not in committed_files]:
        raise ToxPruneError(
            f"The Hub left {missing_files[0]!r} out of the commit. "
            f"Check the .gitignore of {repo}, and push again."
        )
    return PushResult(
        repo,
        url,
        target.private,
        commit_hash,
        uploaded=[name for name in changed_files if name not in copied],
        copied=copied,
        overwritten=[name for name in changed_files if name in target.files],
        deleted=stale_files,
        kept=kept_files,
    )


def _find_other_gguf_files(target: TargetRepo, file_names: list[str]) -> list[str]:
    """Return the repo's GGUF files that are not a version of the quantization in `file_names`."""
    pushed_name = next(filter(is_gguf_name, file_names))
    return sorted(
        name for name in target.files if is_gguf_name(name) and not is_same_quantization(name, pushed_name)
    )


def _resolve_target(repo: str, public: bool) -> tuple[HfApi, TargetRepo]:
    with wrap_hub_errors(repo):
        api = create_client()
        return api, inspect_target(api, resolve_repo_id(api, repo), public=public)


@contextmanager
def _show_upload_progress(label: str, progress: Progress) -> Iterator[None]:
    """Show huggingface_hub's per-file progress bars on a terminal, and a single status line in a log."""
    if progress is not ignore_progress and sys.stderr.isatty():
        yield
    else:
        with progress(label), disable_progress_bars():
            yield
