"""Write, hash and read back one weights file, in a subprocess if it is large.

Meanwhile the main thread builds and checks the tokenizer, in C calls that hold the GIL for tens of
milliseconds. A copying thread needs the GIL after every chunk, so it would make almost no progress.
"""

import os
import pickle
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from subprocess import DEVNULL, PIPE

from toxprune_surgery.checkpoint import stream
from toxprune_surgery.checkpoint.stream import ByteRange, FileSpan
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.progress import ProgressCallback
from toxprune_surgery.utils.subprocesses import start_python_process

MIN_SUBPROCESS_BYTES = 256 << 20  # a smaller file takes about as long to copy as the interpreter to start
_PROGRESS_INTERVAL_BYTES = 32 << 20
_LOW_PRIORITY_NICENESS = 10


@dataclass(frozen=True)
class CopyResult:
    """The hash of a job's byte ranges, and whether the file was read back and equals them."""

    blake3: str
    is_verified: bool


@dataclass(frozen=True)
class CopyJob:
    """Writes `byte_ranges` to `path`. If `path` exists, it is a link or a clone, and is only read."""

    byte_ranges: Sequence[ByteRange]
    path: Path
    should_read_back: bool
    has_low_priority: bool = False  # applies to the subprocess only

    def run(self, advance: ProgressCallback) -> CopyResult:
        is_picklable = all(isinstance(byte_range, FileSpan | bytes) for byte_range in self.byte_ranges)
        if is_picklable and self.size >= MIN_SUBPROCESS_BYTES:
            return self._run_in_subprocess(advance)
        return self.run_in_process(advance)

    @property
    def size(self) -> int:
        return sum(map(len, self.byte_ranges))

    def run_in_process(self, advance: ProgressCallback) -> CopyResult:
        with closing(_SequentialComparer(self.path)) as comparer:
            on_chunk = comparer.compare_next_chunk if self.should_read_back else None
            if self.path.exists():
                digest = stream.hash_byte_ranges(self.byte_ranges, advance, on_chunk)
            else:
                digest = stream.write_and_hash_file(self.byte_ranges, self.path, advance, on_chunk)
        return CopyResult(digest, comparer.equal_byte_count == self.size == self.path.stat().st_size)

    def _run_in_subprocess(self, advance: ProgressCallback) -> CopyResult:
        script = f"from {__name__} import run_worker; run_worker()"
        with start_python_process("-c", script, stdin=PIPE, stdout=PIPE, stderr=DEVNULL) as process:
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError), process.stdin:  # if the worker has exited, stdout is at its end
                pickle.dump(self, process.stdin)
            try:
                while isinstance(message := pickle.load(process.stdout), int):
                    advance(message)
            except EOFError:
                raise ToxPruneError(
                    f"The process that writes {self.path.name} exited with status {process.wait()}. "
                    "It may have run out of memory. Run the command again."
                ) from None
        if isinstance(message, Exception):
            raise message
        assert isinstance(message, CopyResult)
        return message


class _SequentialComparer:
    """Compares consecutive chunks with a file, which need not exist before the first chunk."""

    def __init__(self, path: Path) -> None:
        self.equal_byte_count = 0
        self._path = path
        self._file: BufferedReader | None = None
        self._buffer = bytearray(stream.CHUNK_SIZE)

    def compare_next_chunk(self, expected: memoryview) -> None:
        self._file = self._file or self._path.open("rb")
        byte_count = self._file.readinto(memoryview(self._buffer)[: len(expected)])
        if self._buffer.startswith(expected, 0, byte_count):  # a memcmp, unlike == on memoryviews
            self.equal_byte_count += byte_count

    def close(self) -> None:
        if self._file:
            self._file.close()


def run_worker() -> None:
    """Entry point of the subprocess: read a pickled job from stdin, and write pickled messages to stdout.

    Each message is a byte count, except the last, which is the result or an exception. If the parent has
    died, the next message raises BrokenPipeError, which ends the worker.
    """
    unreported_bytes = 0

    def send_message(message: int | CopyResult | Exception) -> None:
        sys.stdout.buffer.write(pickle.dumps(message))
        sys.stdout.buffer.flush()

    def report_progress(byte_count: int) -> None:
        nonlocal unreported_bytes
        unreported_bytes += byte_count
        if unreported_bytes >= _PROGRESS_INTERVAL_BYTES:
            send_message(unreported_bytes)
            unreported_bytes = 0

    job: CopyJob = pickle.load(sys.stdin.buffer)
    if job.has_low_priority and sys.platform != "win32":
        os.nice(_LOW_PRIORITY_NICENESS)
    try:
        result = job.run_in_process(report_progress)
    except Exception as error:
        send_message(error)
    else:
        send_message(unreported_bytes)
        send_message(result)
