"""Copy, hash and compare byte ranges in constant memory."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, repeat
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import BinaryIO

from blake3 import blake3

from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.progress import ProgressCallback

CHUNK_SIZE = 4 << 20
_FICLONE = 0x40049409  # the Linux ioctl that creates a reflink
_FALLOC_FL_KEEP_SIZE = 1  # allocate blocks without changing the file size
_COPY_BUFFER_SIZE, _COPY_BUFFER_COUNT = 1 << 20, 4  # small enough to stay in the CPU's cache


@dataclass(frozen=True, slots=True)
class FileSpan:
    """A byte range of a file, which can be sliced like `bytes`."""

    path: Path
    start: int
    stop: int

    @classmethod
    def from_file(cls, path: Path) -> FileSpan:
        return cls(path, 0, path.stat().st_size)

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, byte_range: slice) -> FileSpan:
        start, stop, _ = byte_range.indices(len(self))
        return FileSpan(self.path, self.start + start, self.start + stop)


@dataclass(frozen=True, slots=True)
class ComputedSpan:
    """A byte range whose content `read_range(start, stop)` computes on demand."""

    read_range: Callable[[int, int], bytes]
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, byte_range: slice) -> ComputedSpan:
        offsets = range(self.start, self.stop)[byte_range]
        return ComputedSpan(self.read_range, offsets.start, offsets.stop)


ByteRange = FileSpan | ComputedSpan | memoryview | bytes
ChunkCallback = Callable[[memoryview], None]


def allocate_buffer(size: int | None = None) -> memoryview:
    return memoryview(bytearray(CHUNK_SIZE if size is None else min(size, CHUNK_SIZE)))


def iter_chunks(data: ByteRange, buffer: memoryview | None = None) -> Iterator[memoryview]:
    """Yield `data` in chunks of CHUNK_SIZE bytes. A chunk of a file is valid only until the next iteration.

    Reuse one `buffer` across calls, because allocating it costs more than filling it.
    The file is read, not memory-mapped, because truncating a mapped file kills the process with SIGBUS.
    """
    buffer = buffer or allocate_buffer(len(data) if isinstance(data, FileSpan) else 0)
    return _iter_chunks([data], repeat(buffer))


def _iter_chunks(byte_ranges: Sequence[ByteRange], buffers: Iterator[memoryview]) -> Iterator[memoryview]:
    for data in byte_ranges:
        if isinstance(data, FileSpan):
            yield from _read_chunks(data, buffers)
        elif isinstance(data, ComputedSpan):
            for start in range(data.start, data.stop, CHUNK_SIZE):
                yield memoryview(data.read_range(start, min(start + CHUNK_SIZE, data.stop)))
        else:
            for start in range(0, len(data), CHUNK_SIZE):
                yield memoryview(data)[start : start + CHUNK_SIZE]


def _read_chunks(span: FileSpan, buffers: Iterator[memoryview]) -> Iterator[memoryview]:
    """Yield the content of `span`. Each chunk fills the next of `buffers`."""
    with span.path.open("rb") as file:
        file.seek(span.start)
        remaining_bytes = len(span)
        while remaining_bytes:
            chunk = next(buffers)[:remaining_bytes]
            if file.readinto(chunk) != len(chunk):
                raise ToxPruneError(f"{span.path} became shorter while it was being read. Try again.")
            remaining_bytes -= len(chunk)
            yield chunk


def read_bytes(data: ByteRange) -> bytes:
    return b"".join(map(bytes, iter_chunks(data)))


def write_and_hash_file(
    byte_ranges: Sequence[ByteRange],
    path: Path,
    advance: ProgressCallback,
    on_chunk: ChunkCallback | None = None,
) -> str:
    """Write `byte_ranges` to a new file, and return their BLAKE3 hash.

    Each chunk is read once, and a second thread hashes it while it is written. Then `on_chunk` receives it.
    A kernel copy would be no faster, since the hash needs the bytes in this process too.
    """
    size, hasher = sum(map(len, byte_ranges)), blake3()
    buffers = cycle([allocate_buffer(min(size, _COPY_BUFFER_SIZE)) for _ in range(_COPY_BUFFER_COUNT)])
    unhashed_chunks, hashed_chunks = SimpleQueue[memoryview | None](), SimpleQueue[None]()

    def hash_chunks() -> None:
        while (chunk := unhashed_chunks.get()) is not None:
            hasher.update(chunk)
            hashed_chunks.put(None)

    # Not an executor: Ctrl-C inside a contended submit() leaks a global lock, and the process hangs on exit.
    thread = Thread(target=hash_chunks, daemon=True)
    thread.start()
    try:
        with path.open("xb") as file:
            _preallocate_file(file.fileno(), size)
            for chunk_count, chunk in enumerate(_iter_chunks(byte_ranges, buffers), 1):
                unhashed_chunks.put(chunk)
                write_chunk(file, chunk)
                if on_chunk:
                    on_chunk(chunk)
                advance(len(chunk))
                if chunk_count >= _COPY_BUFFER_COUNT:
                    hashed_chunks.get()  # the oldest chunk's buffer is the next to be overwritten
    finally:
        unhashed_chunks.put(None)
        thread.join()
    return hasher.hexdigest()


def write_chunk(file: BinaryIO, chunk: memoryview) -> None:
    file.write(chunk)
    file.flush()


def _preallocate_file(descriptor: int, size: int) -> None:
    """Allocate the file's blocks in one call, which makes writes faster. A failure is ignored.

    os.posix_fallocate is unsuitable: on a filesystem without fallocate, it writes to every block.
    """
    if sys.platform == "linux" and size > CHUNK_SIZE:
        from ctypes import CDLL, c_long

        CDLL(None).fallocate(descriptor, _FALLOC_FL_KEEP_SIZE, c_long(0), c_long(size))


def hash_byte_ranges(
    byte_ranges: Sequence[ByteRange], advance: ProgressCallback, on_chunk: ChunkCallback | None = None
) -> str:
    # blake3.AUTO would start a global thread pool, which deadlocks a process that forks afterwards.
    hasher = blake3(max_threads=os.process_cpu_count() or 1)
    buffer = allocate_buffer(sum(map(len, byte_ranges)))
    for chunk in _iter_chunks(byte_ranges, repeat(buffer)):
        hasher.update(chunk)
        if on_chunk:
            on_chunk(chunk)
        advance(len(chunk))
    return hasher.hexdigest()


def has_equal_bytes(first: ByteRange, second: ByteRange) -> bool:
    return find_unequal_pair([(first, second)]) is None


def find_unequal_pair(pairs: Sequence[tuple[ByteRange, ByteRange]]) -> int | None:
    """Return the index of the first pair whose ranges have different content, or None."""
    max_size = max((len(first) for first, _ in pairs), default=0)
    first_buffer, second_buffer = allocate_buffer(max_size), allocate_buffer(max_size)
    for index, (first, second) in enumerate(pairs):
        if len(first) != len(second):
            return index
        chunk_pairs = zip(iter_chunks(first, first_buffer), iter_chunks(second, second_buffer), strict=True)
        for first_chunk, second_chunk in chunk_pairs:
            if not is_chunk_equal(first_chunk, second_chunk):
                return index
    return None


def is_chunk_equal(first: memoryview, second: memoryview) -> bool:
    import numpy as np

    word_dtype = np.uint8 if len(first) % 8 else np.uint64
    return np.array_equal(np.frombuffer(first, word_dtype), np.frombuffer(second, word_dtype))


def reflink_file(source: Path, target: Path) -> bool:
    """Create `target` as a copy-on-write clone of `source`. Return False if the filesystem cannot."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError), source.open("rb") as source_file, target.open("xb") as target_file:
            fcntl.ioctl(target_file, _FICLONE, source_file.fileno())
            return True
        target.unlink(missing_ok=True)
    return False
