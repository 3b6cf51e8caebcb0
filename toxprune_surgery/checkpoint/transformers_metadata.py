"""The defaults and behaviour of the transformers classes, which the files of a checkpoint may omit.

Collecting them takes seconds, so `scripts/release/update_transformers_metadata.py` records them for the
pinned version of transformers. For any other version they are collected on first use, and cached.
"""

import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import orjson

from toxprune_surgery.tokenizer.vocabulary import Json
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.filesystem import write_atomically

METADATA_PATH = Path(__file__).parent.parent / "data" / "transformers_metadata.json"
_INTROSPECTION_MODULE = "toxprune_surgery.checkpoint.transformers_introspection"


@cache
def load_transformers_metadata() -> Json:
    """Return the metadata of the installed version of transformers, without importing it in this process."""
    recorded_metadata = _parse_metadata(METADATA_PATH.read_bytes())
    recorded_version, installed_version = recorded_metadata["transformers"], version("transformers")
    if installed_version == recorded_version:
        return recorded_metadata

    cache_path = _get_cache_path(installed_version)
    with suppress(OSError, orjson.JSONDecodeError):
        return _parse_metadata(cache_path.read_bytes())
    content = _run_introspection(installed_version, recorded_version)
    with suppress(OSError):  # with a read-only cache, every run collects the metadata
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(cache_path, content)
    return _parse_metadata(content)


def _parse_metadata(content: bytes | str) -> Json:
    metadata: Json = orjson.loads(content)
    return metadata


def _get_cache_path(transformers_version: str) -> Path:
    from huggingface_hub.constants import HF_ASSETS_CACHE

    return Path(HF_ASSETS_CACHE, "toxprune", version("toxprune"), f"transformers-{transformers_version}.json")


def _run_introspection(installed_version: str, recorded_version: str) -> str:
    """Collect the metadata in a subprocess, so that it can run offline, and return it as JSON."""
    process = subprocess.run(
        # -P keeps the working directory, which may contain a model's untrusted code, off sys.path.
        [sys.executable, "-P", "-m", _INTROSPECTION_MODULE],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},  # some default configs look up a backbone on the Hub
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if process.returncode:
        reason = process.stderr.strip().rpartition("\n")[2] or f"exit code {process.returncode}"
        raise ToxPruneError(
            f"Cannot read the class defaults of transformers {installed_version} ({reason}). "
            f"Upgrade toxprune, or run `pip install transformers=={recorded_version}`."
        )
    return process.stdout
