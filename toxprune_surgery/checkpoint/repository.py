"""Access the files of a checkpoint in a local directory or on the Hub. Hub files are downloaded on demand."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import orjson

from toxprune_surgery.checkpoint.gguf.file_names import (
    get_model_stem,
    is_gguf_name,
    list_part_names,
    select_model_files,
)
from toxprune_surgery.checkpoint.gguf.header import GgufFile, has_gguf_magic, read_gguf
from toxprune_surgery.checkpoint.gguf.modelfile import MODELFILE_NAME, read_modelfile
from toxprune_surgery.checkpoint.hub_errors import wrap_hub_errors
from toxprune_surgery.tokenizer.vocabulary import Json
from toxprune_surgery.utils.errors import ToxPruneError

MANIFEST_NAME = "toxprune.json"
MAX_JSON_MEGABYTES = 500
MAX_JSON_DEPTH = 64
_LFS_POINTER_PREFIX = b"version https://git-lfs"
# OWNER/REPO:TAG, with the host that Ollama requires before it, or without.
TAGGED_REPO_PATTERN = re.compile(r"(?:(?:hf|huggingface)\.co/)?(\w[\w.-]*/[\w.-]+):(.+)")


@dataclass(frozen=True)
class ModelSource:
    """A local model directory or GGUF file, or a Hub repo at a resolved revision with its snapshot."""

    directory: Path
    file_names: frozenset[str]  # relative POSIX paths
    repo: str | None = None
    revision: str | None = None
    gguf_names: tuple[str, ...] = ()  # the parts of a GGUF model; empty for a transformers checkpoint
    is_standalone_file: bool = False  # `directory` has other content too, which `file_names` omits
    modelfile_path: Path | None = None  # the Modelfile that refers to a standalone file
    # The inode, size and mtime of each file when it was first seen, and the files that have been read.
    _file_signatures: dict[str, object] = field(default_factory=dict, compare=False, repr=False)
    _fetched_names: set[str] = field(default_factory=set, compare=False, repr=False)
    _gguf_parts: dict[str, GgufFile] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.repo is None:
            self._file_signatures.update(
                (name, _get_file_signature(self.directory / name))
                for name in self.file_names
                if "/" not in name
            )

    @classmethod
    def open(cls, model: str | Path, revision: str | None = None) -> ModelSource:
        path = Path(os.path.expanduser(model))  # noqa: PTH111 (unlike Path.expanduser, it never raises)
        if revision and path.exists():
            kind = "directory" if path.is_dir() else "file"
            raise ToxPruneError(f"{model} is a {kind}, and --revision is for Hub ids. Drop it.")
        if path.is_dir():
            return cls(path, frozenset(list_files(path)))._select_gguf_model(None)
        if re.match(
            r"https?://", str(model), re.IGNORECASE
        ):  # the URL may contain a key, so it is not echoed
            raise ToxPruneError(
                "The model is a URL. Pass a directory or a Hub id (NAMESPACE/NAME). "
                "To measure a served model, run `toxprune audit NAME --url ADDRESS`."
            )
        if path.exists():
            return cls._open_file(path)
        if isinstance(model, str) and (match := TAGGED_REPO_PATTERN.fullmatch(model)):
            return cls._open_repo(match[1], revision)._select_gguf_model(match[2])
        if is_gguf_name(path.name):
            raise ToxPruneError(f"There is no file {model}. Check the path.")
        if isinstance(model, Path) or model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise ToxPruneError(f"There is no directory {model}. Check the path.")
        try:
            source = cls._open_repo(model, revision)
        except ToxPruneError as error:
            raise ToxPruneError(
                f"There is no directory {model}, so it was treated as a Hub id. {error}"
            ) from None
        return source._select_gguf_model(None)

    @classmethod
    def _open_file(cls, path: Path) -> ModelSource:
        """Open a GGUF file, which needs no extension (an Ollama blob has none), or its Modelfile."""
        modelfile_path = None
        if path.is_file() and MODELFILE_NAME.lower() in path.name.lower() and not has_gguf_magic(path):
            modelfile_path, path = path, read_modelfile(path).find_model_path()
        if not (path.is_file() and (is_gguf_name(path.name) or has_gguf_magic(path))):
            raise ToxPruneError(
                f"{path} is a file. Pass the directory that contains it and its config.json, or a GGUF file."
            )
        directory, names = path.parent, list_part_names(path.name)
        if cls(directory, frozenset([MANIFEST_NAME]))._list_recorded_gguf_files() == names:
            return replace(cls.open(directory), modelfile_path=modelfile_path)
        with suppress(ToxPruneError, OSError):
            adjacent = read_modelfile(directory / MODELFILE_NAME)
            if adjacent.find_model_path().samefile(directory / names[0]):
                modelfile_path = modelfile_path or adjacent.path
        return cls(directory, frozenset(names), None, None, names, True, modelfile_path)

    def _select_gguf_model(self, tag: str | None) -> ModelSource:
        """Set `gguf_names`, unless this is a transformers checkpoint and no `tag` asks for a GGUF model."""
        has_gguf = any(map(is_gguf_name, self.file_names))
        recorded_names = (
            self._list_recorded_gguf_files() if has_gguf or MODELFILE_NAME in self.file_names else ()
        )
        has_other_weights = any(name.endswith((".safetensors", ".bin")) for name in self.file_names)
        if recorded_names and not tag:
            return replace(self, gguf_names=recorded_names)
        if not tag and (has_other_weights or not has_gguf):
            return self
        names = select_model_files(self.file_names, tag, str(self))
        # A manifest in the same repo may describe another file.
        file_names = self.file_names if names == recorded_names else self.file_names - {MANIFEST_NAME}
        return replace(self, gguf_names=names, file_names=file_names)

    def _list_recorded_gguf_files(self) -> tuple[str, ...]:
        """Return the GGUF files that the manifest lists. `Manifest.read` reports a corrupt manifest."""
        with suppress(ToxPruneError, KeyError, TypeError, AttributeError):
            names = self.read_json(MANIFEST_NAME)["files"]
            return tuple(sorted(name for name in names if is_gguf_name(name) and Path(name).name == name))
        return ()

    @classmethod
    def _open_repo(cls, repo: str, revision: str | None) -> ModelSource:
        import huggingface_hub as hub
        from huggingface_hub.errors import CachedRepoTreeNotFoundError
        from huggingface_hub.utils.tqdm import disable_progress_bars

        with wrap_hub_errors(repo), disable_progress_bars():
            pinned_revision = hub.resolve_revision(repo, revision=revision)
            directory = Path(
                hub.snapshot_download(repo, revision=pinned_revision, allow_patterns="*config.json")
            )
        try:
            names = [file.path for file in hub.get_cached_repo_tree(repo, revision=pinned_revision.resolved)]
        except CachedRepoTreeNotFoundError:  # offline, with files cached by another client
            names = list_files(directory)
        return cls(directory, frozenset(names), repo, pinned_revision.resolved)

    def __str__(self) -> str:
        return self.repo or str(self.root_path)

    @property
    def root_path(self) -> Path:
        """The directory or standalone file that a prune must not write into or replace."""
        return self.directory / self.gguf_names[0] if self.is_standalone_file else self.directory

    @property
    def path(self) -> Path:
        """The local path from which the model loads: its directory, or its first GGUF file."""
        return self.fetch_file(self.gguf_names[0]) if self.gguf_names else self.directory

    @property
    def load_target(self) -> str | Path:
        """Like `path`, but a Hub id if transformers is to download the weights."""
        return self.repo if self.repo and not self.gguf_names else self.path

    def read_gguf_part(self, name: str, final_size: int | None = None) -> GgufFile:
        """Return the header of one of `gguf_names`, parsed once. A file being written needs `final_size`."""
        if name not in self._gguf_parts:
            self._gguf_parts[name] = read_gguf(self.fetch_file(name), final_size)
        return self._gguf_parts[name]

    @property
    def name(self) -> str:
        if self.repo:
            return self.repo.rpartition("/")[2]
        if self.is_standalone_file:
            return get_model_stem(self.gguf_names[0]) if is_gguf_name(self.gguf_names[0]) else "model"
        directory = Path(os.path.abspath(self.directory))  # noqa: PTH100 (symlinks must not be resolved)
        if directory.parent.name == "snapshots":
            return directory.parent.parent.name.rpartition("--")[2]
        return directory.name

    def fetch_file(self, name: str) -> Path:
        path = self.directory / name
        if self.repo and not path.is_file():
            from huggingface_hub import hf_hub_download

            with wrap_hub_errors(self.repo):
                hf_hub_download(self.repo, name, revision=self.revision)
        self._file_signatures.setdefault(name, _get_file_signature(path))
        self._fetched_names.add(name)
        if not path.is_file():
            raise ToxPruneError(f"{path} is missing or a broken link. Download the model again.")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER_PREFIX)) == _LFS_POINTER_PREFIX:
                raise ToxPruneError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` there.")
        return path

    def require_unchanged(self) -> None:
        """Raise if a fetched file has since been modified, replaced or removed."""
        for name in sorted(self._fetched_names):
            if _get_file_signature(self.directory / name) != self._file_signatures[name]:
                raise ToxPruneError(
                    f"{self.directory / name} changed while it was being read. Wait until the model is "
                    "saved, and run the command again."
                )

    @contextmanager
    def detect_modification(self) -> Iterator[None]:
        """Call `require_unchanged` on exit, even after an error, which a modified file may have caused."""
        try:
            yield
        except Exception:
            self.require_unchanged()
            raise
        self.require_unchanged()

    def read_json(self, name: str) -> Json:
        """Parse the JSON object in the file `name`. Return an empty object if the file does not exist."""
        if name not in self.file_names:
            return {}
        path = self.fetch_file(name)
        if path.stat().st_size > MAX_JSON_MEGABYTES * 10**6:
            raise ToxPruneError(f"{path} is over the limit of {MAX_JSON_MEGABYTES} MB. Check the file.")
        try:
            # Configs may contain Infinity, which only `json` accepts. orjson is faster for tokenizer.json.
            if name == "tokenizer.json":
                content = orjson.loads(path.read_bytes())
            elif _is_deeper_than(content := json.loads(path.read_bytes()), MAX_JSON_DEPTH):
                raise ValueError(f"it nests deeper than {MAX_JSON_DEPTH} levels")
            if not isinstance(content, dict):
                raise ValueError("it is not a JSON object")
        except (ValueError, RecursionError) as error:
            raise ToxPruneError(f"{path} is damaged ({error}). Repair it or download it again.") from error
        return content


def _get_file_signature(path: Path) -> object:
    try:
        stat_result = path.stat()
    except OSError:
        return None
    return stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns


def list_files(directory: Path) -> list[str]:
    """List all files recursively, except the metadata of git and of the Hub client."""
    names = []
    for parent, subdirectories, files in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if name not in (".git", ".cache")]
        symlink_names = [name for name in subdirectories if Path(parent, name).is_symlink()]
        names += [Path(parent, name).relative_to(directory).as_posix() for name in files + symlink_names]
    return sorted(set(names) - {".git", ".gitattributes", ".DS_Store"})


def _is_deeper_than(value: object, max_depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return max_depth == 0 or any(_is_deeper_than(item, max_depth - 1) for item in items)
