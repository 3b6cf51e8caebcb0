"""Files are read back while others are being written. The overlap must not hide corruption."""

import threading
import time
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import Mock

import pytest
from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st

from toxprune_surgery import CheckFailed, ToxPruneError, prune
from toxprune_surgery.checkpoint import copy_job, stream
from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.checkpoint.safetensors_format import encode_header, read_shard
from toxprune_surgery.checkpoint.stream import FileSpan
from toxprune_surgery.checkpoint.weights import index_tensors_by_name
from toxprune_surgery.verification import readback, vocabulary_checks
from toxprune_surgery.verification.readback import hash_and_compare_file
from toxprune_surgery.verification.verifier import Verifier
from toxprune_surgery.writer import checkpoint_writer
from toxprune_surgery.writer.checkpoint_writer import CheckpointWriter

tensor_contents = st.dictionaries(st.sampled_from("abc"), st.lists(st.integers(0, 1), max_size=3).map(bytes))


def flip_last_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def encode_shard(data):
    header = encode_header([(name, "U8", [len(value)]) for name, value in data.items()], {})
    return header + b"".join(data.values())


@given(tensor_contents, tensor_contents, st.sampled_from([b"", b"stray"]))
def test_readback_returns_hash_and_identical_tensors(source_data, output_data, tail):
    content, chunk_sizes = encode_shard(output_data) + tail, []
    with TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "CHUNK_SIZE", 2)
        source_path, path = Path(directory, "source.safetensors"), Path(directory, "model.safetensors")
        source_path.write_bytes(encode_shard(source_data))
        path.write_bytes(content)
        source_tensors = index_tensors_by_name([read_shard(source_path)])
        result = hash_and_compare_file(FileSpan.from_file(path), source_tensors, chunk_sizes.append)
    assert (result.blake3, sum(chunk_sizes)) == (blake3(content).hexdigest(), len(content))
    assert [span for _, span in result.copied_spans if len(span)] == [
        source_tensors[name].data
        for name, data in output_data.items()
        if data and source_data.get(name) == data and not tail
    ]


@given(
    st.lists(st.tuples(st.sampled_from(["a", "b", None]), st.integers(0, 3), st.integers(0, 3)), max_size=4),
    st.sampled_from("ab"),
)
def test_is_verified_copy_matches_byte_origins(planned_ranges, source_name):
    origins, copied_spans = [], []  # origins: the (file name, offset) that each output byte is a copy of
    for name, start, length in planned_ranges:
        if name:
            copied_spans.append((len(origins), FileSpan(Path(name), start, start + length)))
        origins += [(name, offset) for offset in range(start, start + length)]
    result = readback.ReadbackResult("", copied_spans)
    for offset, source_start, length in product(range(len(origins) + 1), range(5), range(1, 4)):
        source_range = FileSpan(Path(source_name), source_start, source_start + length)
        if result.is_verified_copy(source_range, FileSpan(Path("out"), offset, offset + length)):
            expected = [(source_name, source_start + index) for index in range(length)]
            assert origins[offset : offset + length] == expected
    for offset, span in copied_spans:
        assert not len(span) or result.is_verified_copy(
            span, FileSpan(Path("out"), offset, offset + len(span))
        )


@pytest.mark.parametrize("options", [{}, {"keep_ids": True}, {"link": True}, {"max_shard_size": "1GB"}])
@pytest.mark.parametrize("min_subprocess_bytes", [0, 1 << 30])
def test_prune_reads_shards_back_only_while_writing(
    tmp_path, source, wordlist, monkeypatch, options, min_subprocess_bytes
):
    unverified_output = prune(
        source, wordlist, output=tmp_path / "unverified", verify="none", **options
    ).output
    read_names, compared_pairs = [], []
    monkeypatch.setattr(copy_job, "MIN_SUBPROCESS_BYTES", min_subprocess_bytes)
    monkeypatch.setattr(
        readback,
        "hash_and_compare_file",
        lambda file, *rest: read_names.append(file.path.name) or hash_and_compare_file(file, *rest),
    )
    monkeypatch.setattr(stream, "find_unequal_pair", compared_pairs.extend)
    output = prune(source, wordlist, output=tmp_path / "out", verify="files", **options).output
    expected_files, files = (Manifest.read(directory).files for directory in (unverified_output, output))
    assert sorted(read_names) == [name for name in files if not name.endswith(".safetensors")]
    assert not compared_pairs
    del expected_files["README.md"], files["README.md"]  # the card states the verification level
    assert files == expected_files


@pytest.mark.parametrize(
    ("level", "max_bytes", "expected"),
    [("none", 10**9, False), ("files", 10**9, False), ("model", 10**9, True), ("model", 0, False)],
)
def test_copy_has_low_priority_only_beside_slower_model_check(
    tmp_path, source, wordlist, monkeypatch, level, max_bytes, expected
):
    def record_and_run(job, advance, run=copy_job.CopyJob.run):
        priorities.add(job.has_low_priority)
        return run(job, advance)

    priorities = set()
    monkeypatch.setattr(copy_job.CopyJob, "run", record_and_run)
    monkeypatch.setattr(checkpoint_writer, "_BYTES_COPIED_PER_MODEL_CHECK", max_bytes)
    prune(source, wordlist, output=tmp_path / "out", verify=level)
    assert priorities == {expected}


def test_prune_checks_tokenizer_while_writing_weights(tmp_path, source, wordlist, monkeypatch):
    is_tokenizer_checked = threading.Event()

    def write_after_check(file, chunk, write=stream.write_chunk):
        assert not file.name.endswith(".safetensors") or is_tokenizer_checked.wait(60)
        write(file, chunk)

    def compare_and_notify(*arguments, compare=vocabulary_checks.compare_vocabularies):
        is_tokenizer_checked.set()
        return compare(*arguments)

    monkeypatch.setattr(stream, "write_chunk", write_after_check)
    monkeypatch.setattr(vocabulary_checks, "compare_vocabularies", compare_and_notify)
    assert {"hashes", "vocabulary"} <= set(
        prune(source, wordlist, output=tmp_path / "out", verify="files").report.passed
    )


def test_prune_detects_tokenizer_modified_after_its_check(tmp_path, source, wordlist, monkeypatch):
    def check_and_corrupt(verifier, check=Verifier.check_metadata, **settings):
        result = check(verifier, **settings)
        flip_last_bit(verifier.output_directory / "tokenizer.json")
        return result

    monkeypatch.setattr(Verifier, "check_metadata", check_and_corrupt)
    with pytest.raises(CheckFailed, match=r"tokenizer\.json does not match its hash"):
        prune(source, wordlist, output=tmp_path / "out", verify="files")


def corrupt_shard_writes(monkeypatch, corrupt_chunk):
    def write_corrupt_chunk(file, chunk, write=stream.write_chunk):
        is_shard = file.name.endswith(".safetensors")
        write(file, corrupt_chunk(file, bytes(chunk)) if is_shard else chunk)

    monkeypatch.setattr(stream, "write_chunk", write_corrupt_chunk)


def test_readback_detects_corrupt_write(tmp_path, source, wordlist, monkeypatch):
    def flip_last_bit_of_shard(file, chunk):
        is_last_chunk = file.tell() + len(chunk) == (intact_output / Path(file.name).name).stat().st_size
        return chunk[:-1] + bytes([chunk[-1] ^ is_last_chunk])

    intact_output = prune(source, wordlist, output=tmp_path / "intact", verify="none").output
    corrupt_shard_writes(monkeypatch, flip_last_bit_of_shard)
    with pytest.raises(CheckFailed, match=r"(?s)does not match its hash.*differs from the source's"):
        prune(source, wordlist, output=tmp_path / "out", verify="files")


def test_readback_detects_corrupt_write_of_header_metadata(tmp_path, source, wordlist, monkeypatch):
    corrupt_shard_writes(monkeypatch, lambda file, chunk: chunk.replace(b'"format"', b'"formal"', 1))
    with pytest.raises(CheckFailed, match="does not match its hash"):
        prune(source, wordlist, output=tmp_path / "out", verify="files")


def test_readback_rereads_modified_shard(tmp_path, source, wordlist, monkeypatch):
    def write_and_corrupt(writer, output_directory, *arguments, write=CheckpointWriter.write_files):
        files = write(writer, output_directory, *arguments)
        shards = list(output_directory.glob("*.safetensors"))
        time.sleep(0.02)  # longer than the filesystem's timestamp resolution
        flip_last_bit(max(shards))
        return files

    monkeypatch.setattr(CheckpointWriter, "write_files", write_and_corrupt)
    with pytest.raises(CheckFailed, match=r"(?s)does not match its hash.*differs from the source's"):
        prune(source, wordlist, output=tmp_path / "out", verify="files")


def test_interrupt_cancels_reads_and_leaves_no_files(tmp_path, source, wordlist, monkeypatch):
    is_reading = threading.Event()

    def read_forever(file, tensors, advance):
        while True:
            is_reading.set()
            advance(0)
            time.sleep(0.01)

    def raise_interrupt(byte_count):
        if is_reading.is_set():
            raise KeyboardInterrupt

    @contextmanager
    def report_progress(label, total=None, *, in_bytes=False):
        yield raise_interrupt if label == "Checking hashes" else lambda byte_count: None

    monkeypatch.setattr(readback, "hash_and_compare_file", read_forever)
    threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        prune(source, wordlist, output=tmp_path / "out", verify="files", progress=report_progress)
    assert not list(tmp_path.iterdir()) and set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    ("error", "expected_error"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, ToxPruneError)]
)
def test_error_in_metadata_check_cancels_writes(
    tmp_path, source, wordlist, monkeypatch, error, expected_error
):
    def write_forever(byte_ranges, path, advance, *rest, write=stream.write_and_hash_file):
        digest = write(byte_ranges, path, advance, *rest)
        while path.suffix == ".safetensors":
            advance(0)
            time.sleep(0.01)
        return digest

    monkeypatch.setattr(stream, "write_and_hash_file", write_forever)
    monkeypatch.setattr(Verifier, "check_metadata", Mock(side_effect=error))
    threads = set(threading.enumerate())
    with pytest.raises(expected_error):
        prune(source, wordlist, output=tmp_path / "out", verify="files")
    assert not list(tmp_path.iterdir()) and set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    "target", [(readback, "hash_and_compare_file"), (copy_job._SequentialComparer, "compare_next_chunk")]
)
def test_read_error_fails_prune(tmp_path, source, wordlist, monkeypatch, target):
    monkeypatch.setattr(*target, Mock(side_effect=OSError(5, "Input/output error")))
    with pytest.raises(ToxPruneError, match="Input/output error"):
        prune(source, wordlist, output=tmp_path / "out", verify="files")
    assert not list(tmp_path.iterdir())
