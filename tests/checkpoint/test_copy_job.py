"""A copy job gives the same result, progress and errors in a subprocess as in this process."""

import errno
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import Mock

import psutil
import pytest
from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st

from toxprune_surgery import ToxPruneError
from toxprune_surgery.checkpoint import copy_job, stream
from toxprune_surgery.checkpoint.copy_job import CopyJob, CopyResult
from toxprune_surgery.checkpoint.stream import ComputedSpan, FileSpan

LARGE_SPAN = FileSpan(Path("/dev/zero"), 0, 1 << 30)


@pytest.fixture
def use_subprocess(monkeypatch):
    monkeypatch.setattr(copy_job, "MIN_SUBPROCESS_BYTES", 0)


def list_workers():
    return [child for child in psutil.Process().children() if copy_job.__name__ in "".join(child.cmdline())]


@given(
    st.binary(min_size=1, max_size=60),
    st.lists(st.integers(0, 60), max_size=3),
    st.none() | st.integers(0, 59),
    st.sampled_from([-1, 0, 1]),
)
def test_job_hashes_planned_content_and_detects_any_other(
    planned_content, split_offsets, corrupt_index, size_change
):
    content = bytearray((planned_content + b"x")[: len(planned_content) + size_change])
    if content and corrupt_index is not None:
        content[corrupt_index % len(content)] ^= 1

    def write_content(file, chunk):
        nonlocal offset
        start, offset = offset, offset + len(chunk)
        file.write(content[start : offset if offset < len(planned_content) else None])
        file.flush()

    offset = 0
    with (
        TemporaryDirectory() as directory,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(stream, "CHUNK_SIZE", 2)
        patch.setattr(stream, "write_chunk", write_content)
        source_path, path = Path(directory, "source"), Path(directory, "output")
        source_path.write_bytes(planned_content)
        span = FileSpan.from_file(source_path)
        ranges = [span[start:stop] for start, stop in pairwise([0, *sorted(split_offsets), None])]
        result = CopyJob(ranges, path, should_read_back=True).run(lambda byte_count: None)
    assert result == CopyResult(blake3(planned_content).hexdigest(), content == planned_content)


@pytest.mark.parametrize("should_read_back", [False, True])
def test_subprocess_writes_hashes_and_reports_progress(
    tmp_path, use_subprocess, monkeypatch, should_read_back
):
    monkeypatch.delattr(stream, "write_chunk")  # only a subprocess can write now
    content, byte_counts = bytes(range(251)) * 150_000, []
    (tmp_path / "source").write_bytes(content)
    job = CopyJob(
        [b"header", FileSpan.from_file(tmp_path / "source")[7:]], tmp_path / "output", should_read_back
    )
    expected = b"header" + content[7:]
    assert job.run(byte_counts.append) == CopyResult(blake3(expected).hexdigest(), should_read_back)
    assert job.path.read_bytes() == expected
    assert len(byte_counts) > 1 and sum(byte_counts) == len(expected)


@pytest.mark.parametrize("linked_content", [b"abc", b"abd", b"ab", b"abcd"])
def test_subprocess_compares_existing_file(tmp_path, use_subprocess, linked_content):
    (tmp_path / "output").write_bytes(linked_content)
    result = CopyJob([b"abc"], tmp_path / "output", True).run(Mock())
    assert result == CopyResult(blake3(b"abc").hexdigest(), linked_content == b"abc")


def test_computed_span_is_computed_once_in_process(tmp_path, use_subprocess):
    read_range = Mock(return_value=b"abc")
    job = CopyJob([ComputedSpan(read_range, 0, 3)], tmp_path / "output", True)
    assert job.run(Mock()).is_verified and job.path.read_bytes() == b"abc"
    read_range.assert_called_once_with(0, 3)


def test_buffer_is_not_reused_before_slow_hasher_has_read_it(tmp_path, monkeypatch):
    def update_slowly(chunk):
        time.sleep(0.002)
        hashed_content.extend(chunk)

    content, hashed_content = bytes(range(100)), bytearray()
    monkeypatch.setattr(stream, "CHUNK_SIZE", 3)
    monkeypatch.setattr(stream, "blake3", lambda: Mock(update=update_slowly))
    (tmp_path / "source").write_bytes(content)
    span = FileSpan.from_file(tmp_path / "source")
    CopyJob([span[:40], b"header", span[40:]], tmp_path / "output", False).run(Mock())
    assert hashed_content == content[:40] + b"header" + content[40:]


def test_write_does_not_use_executors_global_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(ThreadPoolExecutor, "submit", Mock(side_effect=AssertionError))
    result = CopyJob([b"abc"] * 9, tmp_path / "output", True).run(Mock())
    assert result == CopyResult(blake3(b"abc" * 9).hexdigest(), True)


def test_subprocess_errors_reach_caller(tmp_path, use_subprocess):
    with pytest.raises(OSError) as exception_info:
        CopyJob([b"abc"], tmp_path / "missing" / "output", True).run(Mock())
    assert (exception_info.value.errno, exception_info.value.filename) == (
        errno.ENOENT,
        str(tmp_path / "missing" / "output"),
    )
    (tmp_path / "source").write_bytes(b"abc")
    with pytest.raises(ToxPruneError, match="became shorter"):
        CopyJob([FileSpan(tmp_path / "source", 0, 4)], tmp_path / "output", True).run(Mock())


@pytest.mark.parametrize(("has_low_priority", "increment"), [(False, 0), (True, 10)])
def test_low_priority_applies_to_subprocess_only(tmp_path, has_low_priority, increment):
    def record_niceness(byte_count):
        worker_niceness.extend(worker.nice() for worker in list_workers())
        raise KeyboardInterrupt

    own_niceness, worker_niceness = psutil.Process().nice(), []
    with pytest.raises(KeyboardInterrupt):
        CopyJob([LARGE_SPAN], tmp_path / "output", True, has_low_priority).run(record_niceness)
    (tmp_path / "output").unlink()
    assert worker_niceness == [min(own_niceness + increment, 19)]
    assert psutil.Process().nice() == own_niceness


def test_cancellation_kills_subprocess(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        CopyJob([LARGE_SPAN], tmp_path / "output", True).run(Mock(side_effect=KeyboardInterrupt))
    assert not list_workers() and (tmp_path / "output").stat().st_size < len(LARGE_SPAN)
    (tmp_path / "output").unlink()


def test_killed_subprocess_is_reported(tmp_path):
    with pytest.raises(ToxPruneError, match="writes output exited with status -9"):
        CopyJob([LARGE_SPAN], tmp_path / "output", True).run(
            lambda byte_count: [worker.kill() for worker in list_workers()]
        )
    (tmp_path / "output").unlink()


def test_subprocess_exits_when_parent_pipe_closes(tmp_path):
    command = [sys.executable, "-c", f"from {copy_job.__name__} import run_worker; run_worker()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        worker.stdout.close()
        worker.stdin.write(pickle.dumps(CopyJob([LARGE_SPAN], tmp_path / "output", True)))
    assert worker.returncode and 0 < (tmp_path / "output").stat().st_size < len(LARGE_SPAN)
    (tmp_path / "output").unlink()
