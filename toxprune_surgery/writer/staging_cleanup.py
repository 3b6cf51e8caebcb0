"""Remove a staging directory, also after the process that wrote it was killed."""

import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from toxprune_surgery.utils.subprocesses import start_python_process

NEW_NAME, PREVIOUS_NAME, LOCK_NAME = "new", "old", "lock"


def get_staging_directory(destination: Path) -> Path:
    return destination.with_name(f".{destination.name}.partial")


def clear_staging_directory(destination: Path) -> None:
    """Delete the staged files of `destination`. The caller holds the lock."""
    staging_directory = get_staging_directory(destination)
    # Restore the previous output if a run was killed between the two renames.
    if (staging_directory / PREVIOUS_NAME).exists() and not destination.exists():
        (staging_directory / PREVIOUS_NAME).rename(destination)
    for name in (NEW_NAME, PREVIOUS_NAME):
        shutil.rmtree(staging_directory / name, ignore_errors=True)


@contextmanager
def lock_staging_directory(destination: Path, created_directories: Sequence[Path]) -> Iterator[None]:
    """Lock the staging directory, and remove it on exit with those of `created_directories` that are empty.

    Raises:
        filelock.Timeout: Another process holds the lock.
    """
    from filelock import FileLock

    staging_directory = get_staging_directory(destination)
    try:
        staging_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(staging_directory / LOCK_NAME, timeout=0):
            try:
                clear_staging_directory(destination)
                yield
            finally:
                clear_staging_directory(destination)
                with suppress(OSError):
                    (staging_directory / LOCK_NAME).unlink()
    finally:
        for directory in (staging_directory, *created_directories):
            with suppress(OSError):
                directory.rmdir()


@contextmanager
def start_watchdog(destination: Path, created_directories: Sequence[Path]) -> Iterator[None]:
    """Run a process that cleans up if this one dies inside the `with` block, as on SIGKILL.

    It blocks on a pipe that the kernel closes when this process ends, and imports nothing until then.
    """
    script = f"import sys; sys.stdin.read(); from {__name__} import run_cleanup; run_cleanup()"
    with start_python_process(
        "-S",
        "-c",
        script,
        destination,
        *created_directories,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # a signal to the process group must not reach it
    ):
        yield


def run_cleanup() -> None:
    """Entry point of the watchdog. If a new run holds the lock, this raises and leaves its files alone."""
    destination, *created_directories = map(Path, sys.argv[1:])
    with lock_staging_directory(destination, created_directories):
        pass
