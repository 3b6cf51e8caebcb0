"""Write the output to a sibling directory and rename it, so that it appears atomically."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from toxprune_surgery.checkpoint.audit_record import AUDIT_RECORD_NAME
from toxprune_surgery.checkpoint.manifest import MANIFEST_NAME, Manifest
from toxprune_surgery.utils.errors import ToxPruneError, UsageError
from toxprune_surgery.writer.staging_cleanup import (
    NEW_NAME,
    PREVIOUS_NAME,
    get_staging_directory,
    lock_staging_directory,
    start_watchdog,
)


def validate_output_directory(output: Path, source: Path, overwrite: bool) -> None:
    if output.is_symlink() and not output.exists():
        raise ToxPruneError(f"The output {output} is a broken link. Remove it, or choose another --output.")
    if output.resolve().is_relative_to(source.resolve()):
        raise UsageError(f"The output {output} is the source or inside it. Choose another --output.")
    if not output.exists():
        return
    if source.is_file() and source.resolve().is_relative_to(output.resolve()):
        raise UsageError(f"The output {output} contains the source. Choose another --output.")
    if not output.is_dir():
        raise ToxPruneError(f"The output {output} already exists as a file. Choose another --output.")
    if os.path.ismount(output) or output.samefile("."):
        raise UsageError(f"{output} is a mount point or the working directory. Use a subdirectory of it.")
    if not any(output.iterdir()):
        return
    if not (output / MANIFEST_NAME).is_file():
        raise ToxPruneError(
            f"{output} already exists and is not an earlier output, so not even --overwrite replaces it. "
            "Choose another --output."
        )
    if not overwrite:
        raise ToxPruneError(f"{output} already exists. Pass --overwrite, or choose another --output.")
    if unrecorded := _find_unrecorded_paths(output):
        raise ToxPruneError(
            f"{output} contains {min(unrecorded)}, which toxprune did not write and --overwrite would "
            "delete. Move it, or choose another --output."
        )


def _find_unrecorded_paths(output: Path) -> set[Path]:
    """Return the relative paths in an existing output that its manifest does not list."""
    files = [Path(name) for name in (MANIFEST_NAME, AUDIT_RECORD_NAME, *Manifest.read(output).files)]
    recorded_paths = {*files, *(directory for file in files for directory in file.parents)}
    return {path.relative_to(output) for path in output.rglob("*")} - recorded_paths


@contextmanager
def stage_output(output: Path, source: Path, overwrite: bool) -> Iterator[Path]:
    """Yield an empty directory that is renamed to `output` if the `with` block succeeds."""
    from filelock import Timeout

    destination = output.resolve()
    staging_directory = get_staging_directory(destination)
    new_output = staging_directory / NEW_NAME
    created_directories = [directory for directory in staging_directory.parents if not directory.exists()]
    try:
        with (
            start_watchdog(destination, created_directories),
            lock_staging_directory(destination, created_directories),
        ):
            validate_output_directory(output, source, overwrite)
            new_output.mkdir()
            yield new_output
            validate_output_directory(output, source, overwrite)
            if destination.exists():
                shutil.copymode(destination, new_output)
                destination.rename(staging_directory / PREVIOUS_NAME)
            new_output.rename(destination)
    except Timeout:
        raise ToxPruneError(f"Another run is writing {output}. Wait, or choose another --output.") from None
    except OSError as error:
        if error.filename and Path(error.filename).is_relative_to(source):
            raise
        raise ToxPruneError(
            f"Cannot write {output}: {error.strerror}. Fix the error, or choose another --output."
        ) from error


def require_disk_space(directory: Path, required_bytes: int) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise ToxPruneError(
            f"The output needs {required_bytes / 1e6:,.0f} MB of disk space, but only "
            f"{free_bytes / 1e6:,.0f} MB are free. Free up space, or choose another --output."
        )
