"""File system helpers."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from toxprune_surgery.utils.errors import UsageError


def write_atomically(path: Path, text: str) -> None:
    """Write `text` to a temporary file and rename it to `path`, so that `path` is never partly written."""
    # A file in a private directory has a unique path, as from mkstemp, and also gets the umask's mode.
    with TemporaryDirectory(prefix=".toxprune-", dir=path.parent) as directory:
        temporary_path = Path(directory, path.name)
        temporary_path.write_text(text, "utf-8", errors="replace")
        temporary_path.replace(path)


def check_writable(path: Path, flag: str, *, appends: bool = False) -> None:
    """Raise `UsageError` unless `path` can be replaced or, with `appends`, appended to."""
    try:
        if not (appends and path.exists()):
            TemporaryFile(dir=path.parent).close()
        elif not os.access(path, os.W_OK):
            path.open("a").close()  # raises the error that names the cause
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Pass another path to {flag}.") from None
