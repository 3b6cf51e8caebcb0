import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections import namedtuple
from contextlib import contextmanager

import psutil
import pytest
import tiny

from toxprune_surgery import ToxPruneError, prune, verify

INDEX = "model.safetensors.index.json"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def get_first_shard(directory):
    return min(directory.glob("*.safetensors"))


def set_head_shard(directory, name):
    weight_map = json.loads((directory / INDEX).read_text())["weight_map"]
    tiny.edit_json(directory / INDEX, weight_map=weight_map | {"lm_head.weight": name})


def replace_with_single_file(directory, name):
    shutil.rmtree(directory)
    directory.mkdir()
    (directory / name).write_text("{}")


def add_external_symlink(directory):
    (directory.parent / "private.txt").write_text("secret")
    (directory / "LICENSE").symlink_to(directory.parent / "private.txt")


CORRUPTIONS_BY_MESSAGE = {
    "missing the shard": lambda directory: get_first_shard(directory).unlink(),
    "truncated": lambda directory: os.truncate(get_first_shard(directory), 5000),
    "Git LFS pointer": lambda directory: get_first_shard(directory).write_text(LFS_POINTER),
    "git lfs pull": lambda directory: (directory / "tokenizer.json").write_text(LFS_POINTER),
    "over the limit of 100 MB": lambda directory: get_first_shard(directory).write_bytes(
        (2**40).to_bytes(8, "little")
    ),
    "outside the model directory": lambda directory: set_head_shard(directory, "../other.safetensors"),
    "has shards but no": lambda directory: (directory / INDEX).unlink(),
    "config.json is damaged": lambda directory: (directory / "config.json").write_text('{"model_type": '),
    "nests deeper": lambda directory: (directory / "config.json").write_text('{"a":' * 99 + "1" + "}" * 99),
    "has no config.json": lambda directory: (directory / "config.json").unlink(),
    "has no tokenizer files": lambda directory: (directory / "tokenizer.json").unlink(),
    "tokenizer of .* is malformed": lambda directory: (directory / "tokenizer.json").write_text(
        '{"model": 3}'
    ),
    "not this model's": lambda directory: tiny.edit_json(directory / "config.json", vocab_size=340),
    "one row for each": lambda directory: tiny.edit_json(directory / "config.json", vocab_size=999),
    "cannot load the config": lambda directory: tiny.edit_json(
        directory / "config.json", model_type="nonesuch"
    ),
    "LoRA adapter": lambda directory: replace_with_single_file(directory, "adapter_config.json"),
    "A config of .* is malformed": lambda directory: tiny.edit_json(
        directory / "generation_config.json", suppress_tokens=5
    ),
    "GGUF": lambda directory: replace_with_single_file(directory, "model.gguf"),
    "would be published": add_external_symlink,
}


@pytest.mark.parametrize("message", CORRUPTIONS_BY_MESSAGE)
def test_invalid_source_raises_and_leaves_no_files(tmp_path, source, wordlist, message):
    source_copy = shutil.copytree(source, tmp_path / "in")
    CORRUPTIONS_BY_MESSAGE[message](source_copy)
    with pytest.raises(ToxPruneError, match=message) as exception_info:
        prune(source_copy, wordlist, output=tmp_path / "new" / "out")
    assert exception_info.value.exit_code == 1
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(("text", "message"), [("# none\n", "no words"), ("zqzq", "would remove nothing")])
def test_wordlist_that_removes_nothing_is_rejected(tmp_path, source, text, message):
    (tmp_path / "list.txt").write_text(text)
    with pytest.raises(ToxPruneError, match=message):
        prune(source, tmp_path / "list.txt", output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_output_inside_source_is_rejected(tmp_path, source, wordlist):
    (tmp_path / "alias").symlink_to(source)
    for output in (source, source / "inside", tmp_path / "alias"):
        with pytest.raises(ToxPruneError, match="is the source"):
            prune(source, wordlist, output=output, overwrite=True)


def test_overwrite_replaces_only_previous_output(tmp_path, source, wordlist):
    output = tmp_path / "out"
    output.mkdir()
    (output / "notes.txt").write_text("mine")
    with pytest.raises(ToxPruneError, match="not an earlier output"):
        prune(source, wordlist, output=output, overwrite=True)
    (output / "notes.txt").unlink()
    prune(source, wordlist, output=output, verify="none")
    with pytest.raises(ToxPruneError, match="Pass --overwrite"):
        prune(source, wordlist, output=output)
    prune(source, wordlist, output=output, overwrite=True, max_shard_size="1GB", verify="none")
    assert [path.name for path in output.glob("*.safetensors")] == ["model.safetensors"]
    (output / "notes.txt").write_text("mine")
    with pytest.raises(ToxPruneError, match="notes"):
        prune(source, wordlist, output=output, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_insufficient_disk_space_is_rejected_before_writing(tmp_path, source, wordlist, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(1000))
    with pytest.raises(ToxPruneError, match="disk space"):
        prune(source, wordlist, output=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_write_error_leaves_no_files(tmp_path, source, wordlist, toxprune):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (15_000, 15_000))

    process = toxprune("prune", source, "-w", wordlist, "-o", "out", preexec_fn=limit_file_size)
    assert process.returncode == 1
    assert "Cannot write out: File too large" in process.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, where not even root may write")
def test_read_only_output_path_is_reported(source, wordlist):
    with pytest.raises(ToxPruneError, match="Cannot write /proc/out"):
        prune(source, wordlist, output="/proc/out")


# The CLI, paused after writing its first shard until it receives a signal.
PAUSED_CLI_SCRIPT = """
import os, time
from toxprune_surgery.writer.shards import OutputShard
from toxprune_surgery.cli.app import main
write = OutputShard.write_file
def write_and_wait(shard, output_directory, advance, **settings):
    write(shard, output_directory, advance, **settings)
    os.write(1, b"paused\\n")
    while True:
        advance(0)
        time.sleep(0.05)
OutputShard.write_file = write_and_wait
main()
"""


@contextmanager
def start_paused_prune(source, wordlist, output):
    command = [
        sys.executable,
        "-c",
        PAUSED_CLI_SCRIPT,
        "prune",
        source,
        "-w",
        wordlist,
        "-o",
        output,
        "--overwrite",
    ]
    # Restore the signals that a shell or nohup makes background processes ignore.
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: [
            signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGHUP)
        ],
    ) as process:
        try:
            assert process.stdout.readline() == "paused\n"
            yield process
        finally:
            process.kill()


def wait_for_exit(process):
    """Wait for an orphan, which stays a zombie in a container without an init process."""
    for _ in range(600):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.1)
    pytest.fail(f"{process} is still running.")


def test_concurrent_run_is_rejected_and_killed_run_is_cleaned_up(tmp_path, source, wordlist):
    output = tmp_path / "out"
    with start_paused_prune(source, wordlist, output) as process:
        children = psutil.Process(process.pid).children()
        with pytest.raises(ToxPruneError, match="Another run"):
            prune(source, wordlist, output=output)
        assert list(tmp_path.rglob("*.safetensors"))
    for child in children:
        wait_for_exit(child)
    assert len(children) == 2 and not list(tmp_path.iterdir())
    prune(source, wordlist, output=output, verify="files")
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_interrupt_preserves_previous_output(tmp_path, source, wordlist, signal_number):
    output = prune(source, wordlist, output=tmp_path / "out", verify="none").output
    previous_files = tiny.read_directory(tmp_path)
    with start_paused_prune(source, wordlist, output) as process:
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate(timeout=120)[1]
    assert process.returncode == 130
    assert tiny.read_directory(tmp_path) == previous_files


def test_previous_output_is_restored_after_crash_between_renames(tmp_path, source, wordlist):
    output = prune(source, wordlist, output=tmp_path / "out", verify="none").output
    (tmp_path / ".out.partial").mkdir()
    output.rename(tmp_path / ".out.partial" / "old")
    with pytest.raises(ToxPruneError, match="already exists"):
        prune(source, wordlist, output=output)
    assert verify(output, level="files").ok


@pytest.mark.parametrize("name", [".cache/notes.txt", "sub/.git/", ".git/", ".gitattributes", "empty/"])
def test_overwrite_preserves_hidden_files(tmp_path, source, wordlist, name):
    output = prune(source, wordlist, output=tmp_path / "out", verify="none").output
    user_path = output / name
    (user_path if name.endswith("/") else user_path.parent).mkdir(parents=True, exist_ok=True)
    user_path.touch()
    with pytest.raises(ToxPruneError, match="which toxprune did not write"):
        prune(source, wordlist, output=output, overwrite=True, verify="none")
    assert user_path.exists()


def resave_checkpoint(directory):
    tiny.save_checkpoint(directory, tiny.build_tokenizer(chat=True), shard_size="25KB", initializer_range=0.1)


MODIFICATIONS = {
    "saved again": resave_checkpoint,
    "truncated": lambda directory: os.truncate(get_first_shard(directory), 100),
    "removed": lambda directory: get_first_shard(directory).unlink(),
}


@pytest.mark.parametrize("change", MODIFICATIONS)
@pytest.mark.parametrize(
    ("step", "level"), [("Choosing tokens", "none"), ("Writing", "none"), ("Running the model", "model")]
)
def test_source_modification_during_prune_is_detected(tmp_path, source, wordlist, change, step, level):
    source_copy = shutil.copytree(source, tmp_path / "in")

    @contextmanager
    def report_progress(label, total=None, *, in_bytes=False):
        if label == step:
            MODIFICATIONS[change](source_copy)
        yield lambda byte_count: None

    with pytest.raises(ToxPruneError, match="changed while it was being read") as exception_info:
        prune(source_copy, wordlist, output=tmp_path / "out", verify=level, progress=report_progress)
    assert exception_info.value.exit_code == 1 and list(tmp_path.iterdir()) == [source_copy]
