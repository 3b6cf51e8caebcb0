"""Read an output's files in background threads: one pass both hashes them and compares tensors."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from operator import itemgetter
from pathlib import Path

from blake3 import blake3

from toxprune_surgery.checkpoint import stream
from toxprune_surgery.checkpoint.file_jobs import FileJobExecutor
from toxprune_surgery.checkpoint.gguf.file_names import is_gguf_name
from toxprune_surgery.checkpoint.gguf.header import read_gguf
from toxprune_surgery.checkpoint.reader import Checkpoint, read_shards
from toxprune_surgery.checkpoint.safetensors_format import Tensor, read_shard
from toxprune_surgery.checkpoint.stream import ByteRange, FileSpan
from toxprune_surgery.checkpoint.weights import index_tensors_by_name
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.progress import ProgressCallback

_PROGRESS_INTERVAL_SECONDS = 0.1


@dataclass(frozen=True)
class ReadbackResult:
    """A file's hash, and the ranges of the file that were found equal to a range of a source file."""

    blake3: str
    copied_spans: Sequence[tuple[int, FileSpan]]  # (file offset, source range), sorted by offset

    def is_verified_copy(self, source_range: ByteRange, file_range: FileSpan) -> bool:
        """Return whether the readback has compared `file_range` with `source_range`, and they were equal."""
        index = bisect_right(self.copied_spans, file_range.start, key=itemgetter(0)) - 1
        if index < 0 or len(source_range) != len(file_range):
            return False
        offset, span = self.copied_spans[index]
        return span[file_range.start - offset : file_range.stop - offset] == source_range


@dataclass
class _ReadJob:
    """A pending or finished read of one file."""

    file_signature: object  # taken before the read started, or when the writer closed the file
    future: Future[ReadbackResult]
    chunk_sizes: list[int]  # of the chunks read so far; the reader thread appends to it


class ReadbackPool:
    """Schedules file reads, and caches each result until the file is modified."""

    def __init__(self, executor: FileJobExecutor, source_tensors: Mapping[str, Tensor]) -> None:
        self.source_tensors = source_tensors
        self._executor = executor
        self._jobs: dict[Path, _ReadJob] = {}

    def start_read(self, path: Path) -> None:
        self._get_or_start_job(path)

    def record_verified_copy(self, path: Path, byte_ranges: Sequence[ByteRange], digest: str) -> None:
        """Cache the result for `path`, which was read back while it was written, and equals `byte_ranges`."""
        *offsets, size = accumulate(map(len, byte_ranges), initial=0)
        copied_spans = [
            (offset, span)
            for offset, span in zip(offsets, byte_ranges, strict=True)
            if isinstance(span, FileSpan)
        ]
        future = Future[ReadbackResult]()
        future.set_result(ReadbackResult(digest, copied_spans))
        self._jobs[path.resolve()] = _ReadJob(_get_file_signature(path), future, [size])

    def collect_results(self, paths: Iterable[Path], advance: ProgressCallback) -> dict[Path, ReadbackResult]:
        jobs = {path: self._get_or_start_job(path) for path in paths}
        pending, bytes_reported = {job.future for job in jobs.values()}, 0
        while pending:
            finished, pending = wait(pending, _PROGRESS_INTERVAL_SECONDS, FIRST_EXCEPTION)
            for future in finished:
                future.result()  # propagates a read error immediately
            bytes_read = sum(sum(job.chunk_sizes) for job in jobs.values())
            advance(bytes_read - bytes_reported)
            bytes_reported = bytes_read
        return {path: job.future.result() for path, job in jobs.items()}

    def _get_or_start_job(self, path: Path) -> _ReadJob:
        """Reuse an existing job for `path` only if the file's signature is unchanged."""
        path, file_signature = path.resolve(), _get_file_signature(path)
        if path not in self._jobs or self._jobs[path].file_signature != file_signature:
            chunk_sizes: list[int] = []
            read_file = partial(hash_and_compare_file, FileSpan.from_file(path), self.source_tensors)
            future = self._executor.submit(read_file, chunk_sizes.append)
            self._jobs[path] = _ReadJob(file_signature, future, chunk_sizes)
        return self._jobs[path]


def _get_file_signature(path: Path) -> object:
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@contextmanager
def open_readback_pool(source: Checkpoint | None) -> Iterator[ReadbackPool]:
    with FileJobExecutor() as executor:
        yield ReadbackPool(executor, index_tensors_by_name(read_shards(source.source)) if source else {})


def hash_and_compare_file(
    file: FileSpan, source_tensors: Mapping[str, Tensor], advance: ProgressCallback
) -> ReadbackResult:
    hasher, copied_spans = blake3(), []
    source_buffer, output_buffer = stream.allocate_buffer(), stream.allocate_buffer()

    def hash_range(start: int, stop: int) -> None:
        for chunk in stream.iter_chunks(file[start:stop], output_buffer) if start < stop else ():
            hasher.update(chunk)
            advance(len(chunk))

    offset = 0
    for tensor in _list_tensors(file):
        assert isinstance(tensor.data, FileSpan)
        hash_range(offset, tensor.data.start)  # the header, or padding
        offset = tensor.data.stop
        source_data = source_tensors[tensor.name].data if tensor.name in source_tensors else None
        source_chunks = stream.iter_chunks(source_data or b"", source_buffer)
        is_identical = isinstance(source_data, FileSpan) and len(source_data) == len(tensor.data)
        for chunk in stream.iter_chunks(tensor.data, output_buffer):
            hasher.update(chunk)
            is_identical = is_identical and stream.is_chunk_equal(chunk, next(source_chunks))
            advance(len(chunk))
        if is_identical:
            assert isinstance(source_data, FileSpan)
            copied_spans.append((tensor.data.start, source_data))
    hash_range(offset, len(file))
    return ReadbackResult(hasher.hexdigest(), copied_spans)


def _list_tensors(file: FileSpan) -> Sequence[Tensor]:
    """Return the tensors of a weights file, or () for another file or a corrupt shard.

    Those are only hashed. The shape check reports a corrupt shard.
    """
    with suppress(ToxPruneError):
        if file.path.suffix == ".safetensors":
            return read_shard(file.path).tensors
        if is_gguf_name(file.path.name):
            return read_gguf(file.path).tensors
    return ()
