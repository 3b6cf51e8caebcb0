"""Edit an output's manifest, so that a test reaches the checks after the hashes."""

from dataclasses import replace

from blake3 import blake3

from toxprune_surgery.checkpoint.manifest import FileRecord, Manifest


def update_hashes(directory):
    """Record the current hashes in the manifest, as a writer with a bug would."""
    manifest = Manifest.read(directory)
    files = {
        name: FileRecord(
            (directory / name).stat().st_size, blake3((directory / name).read_bytes()).hexdigest()
        )
        for name in manifest.files
    }
    replace(manifest, files=files).write(directory)
