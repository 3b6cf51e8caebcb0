"""Upload a directory to a Hub repo in one commit, skipping the files that the Hub already has."""

import hashlib
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationCopy, CommitOperationDelete, HfApi
from huggingface_hub.errors import FileDuplicationError, HfHubHTTPError
from huggingface_hub.hf_api import RepoFile

from toxprune_surgery.checkpoint.hub_errors import sanitize_message, wrap_hub_errors
from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.hub.target import TargetRepo, list_files
from toxprune_surgery.utils.errors import ToxPruneError


def find_identical_files(
    model_directory: Path, names: Collection[str], remote_files: Mapping[str, RepoFile]
) -> list[str]:
    """Return the files in `names` whose content equals that of the same path in `remote_files`."""

    def is_identical(name: str) -> bool:
        path, remote_file = model_directory / name, remote_files.get(name)
        if remote_file is None or remote_file.size != path.stat().st_size:
            return False
        if remote_file.lfs:
            with path.open("rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest() == remote_file.lfs.sha256
        if remote_file.xet_hash:
            from hf_xet import hash_files

            return bool(hash_files([str(path)])[0].hash == remote_file.xet_hash)
        blob = b"blob %d\0" % remote_file.size + path.read_bytes()
        algorithm = "sha256" if len(remote_file.blob_id) == 64 else "sha1"
        return hashlib.new(algorithm, blob).hexdigest() == remote_file.blob_id

    with ThreadPoolExecutor() as pool:
        return [
            name for name, identical in zip(names, pool.map(is_identical, names), strict=True) if identical
        ]


def find_copyable_files(api: HfApi, model_directory: Path, manifest: Manifest) -> list[str]:
    """Return the large files that the Hub can copy from the source repo."""
    if manifest.source_id is None:
        return []
    try:
        source_files = list_files(api, manifest.source_id, manifest.source_revision)
    except HfHubHTTPError:
        return []  # The source repo is deleted or inaccessible, so every file is uploaded.
    # huggingface_hub copies a file across repos only if it has both an LFS and a Xet hash.
    large_files = {name: file for name, file in source_files.items() if file.lfs and file.xet_hash}
    # `unchanged` refers to the local cache, which may have been edited, so compare with the Hub's hash.
    return find_identical_files(
        model_directory, [name for name, record in manifest.files.items() if record.unchanged], large_files
    )


def commit_files(
    api: HfApi,
    target: TargetRepo,
    model_directory: Path,
    manifest: Manifest,
    *,
    names: Collection[str],
    copies: Collection[str],
    deletions: Collection[str],
) -> tuple[str, list[str]]:
    """Commit `names`, copying `copies` from the source repo. Return the commit hash and the copied files.

    If the Hub rejects the server-side copy, those files are uploaded instead.
    """
    uploads = {name: CommitOperationAdd(name, model_directory / name) for name in names}
    parent_commit = target.head_commit

    def create_commit(copied: Collection[str]) -> tuple[str, list[str]]:
        additions = [upload for name, upload in uploads.items() if name not in copied]
        # Pass empty ignore rules: the repo's .gitignore would silently exclude files.
        api.preupload_lfs_files(target.repo_id, additions, free_memory=False, gitignore_content="#\n")
        source = manifest.source_revision, manifest.source_id, "model"
        commit_info = api.create_commit(
            target.repo_id,
            [
                *(CommitOperationDelete(name, is_folder=False) for name in deletions),
                *(CommitOperationCopy(name, name, *source) for name in copied),
                *additions,
            ],
            commit_message=f"Add a model with {len(manifest.removed_ids):,} tokens pruned",
            parent_commit=parent_commit,
        )
        return commit_info.oid, list(copied)

    try:
        with wrap_hub_errors(target.repo_id):
            parent_commit = parent_commit or _create_repo(api, target)
            try:
                return create_commit(copies)
            except (FileDuplicationError, HfHubHTTPError) as error:
                if isinstance(error, HfHubHTTPError) and not (
                    copies and _is_source_repo_error(error, target)
                ):
                    raise
                return create_commit(())
    # The client and its Xet uploader also raise built-in exceptions.
    except (ValueError, RuntimeError, OSError) as error:
        raise ToxPruneError(
            f"The push to {target.repo_id} failed ({sanitize_message(error)}). "
            "To finish, run the same command again."
        ) from None


def _create_repo(api: HfApi, target: TargetRepo) -> str | None:
    # No exist_ok: a repo created since the preflight check may be public or contain another model.
    api.create_repo(target.repo_id, private=target.private)
    return api.model_info(target.repo_id, expand=["sha"]).sha


def _is_source_repo_error(error: HfHubHTTPError, target: TargetRepo) -> bool:
    """Whether the failed request was for a repo other than `target`.

    The source is not matched by id, because a renamed repo redirects to an unknown id.
    """
    path = error.response.url.path.lower()
    return "/api/models/" in path and f"/api/models/{target.repo_id.lower()}/" not in path
