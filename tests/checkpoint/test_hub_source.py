"""Prune a model from a fake Hub, and push the output to it."""

import json

import pytest
import tiny
from fake_hub import DROP_CONNECTION, HttpError, run_toxprune, serve_fake_hub
from huggingface_hub import ModelCard, constants

from toxprune_surgery import ToxPruneError, WordList, prune, push
from toxprune_surgery.checkpoint.hub_errors import wrap_hub_errors

SOURCE, REPO = "acme/base", "me/clean"
WORDS = WordList(tiny.WORDS)
UNUSED_FILES = {
    "pytorch_model.bin": b"weights",
    "onnx/model.onnx": b"weights",
    "original/params.pth": b"weights",
}
MODEL_CARD = b"---\nlicense: mit\n---\nA darn good model.\n"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save_checkpoint(tmp_path_factory.mktemp("base"), shard_size="24KB", num_hidden_layers=6)


@pytest.fixture
def hub(tmp_path, source, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "words.txt").write_text("\n".join(tiny.WORDS))
    with serve_fake_hub(tmp_path / "home") as hub:
        hub.add_repo(
            SOURCE, tiny.read_directory(source) | UNUSED_FILES | {"README.md": MODEL_CARD, "LICENSE": b"MIT"}
        )
        yield hub


def prune_hub_model(**options):
    return prune(SOURCE, WORDS, verify="files", **options)


def list_unchanged_shards(hub, directory):
    source_files = hub.repos[SOURCE].files
    return sorted(
        path.name for path in directory.glob("*.safetensors") if path.read_bytes() == source_files[path.name]
    )


def prune_and_push(*options):
    return run_toxprune(
        "prune", SOURCE, "--wordlist", "words.txt", "--verify", "files", "--push", REPO, *options
    )


def test_prune_downloads_only_required_files_and_records_the_source(hub, source, tmp_path):
    result = prune_hub_model()
    assert sorted(hub.downloaded) == sorted([*tiny.read_directory(source), "README.md", "LICENSE"])
    tiny.assert_logits_preserved(source, result.output, result.plan.removed_ids)
    card = ModelCard.load(result.output / "README.md")
    assert (card.data.base_model, card.data.license) == (SOURCE, "mit")
    for name in ("README.md", "toxprune.json"):
        text = (result.output / name).read_text("utf-8")
        assert hub.repos[SOURCE].head in text and not WORDS.holds(text) and str(tmp_path) not in text


def test_dry_run_downloads_no_weights(hub):
    assert prune_hub_model(dry_run=True).plan.removed_ids
    assert all(name.endswith(".json") for name in hub.downloaded)


def test_local_and_cached_sources_work_offline(hub, source, monkeypatch):
    prune(source, WORDS, output="local")
    assert hub.calls == []
    online = prune_hub_model(output="online").output
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert tiny.read_directory(prune_hub_model(output="offline").output) == tiny.read_directory(online)


def test_gated_or_missing_source_raises_a_clear_error(hub):
    hub.repos[SOURCE].gated = True
    with pytest.raises(ToxPruneError, match=f"is gated. Ask for access at {hub.url}/{SOURCE}"):
        prune_hub_model()
    with pytest.raises(ToxPruneError, match="acme/bass was not found"):
        prune("acme/bass", WORDS)


@pytest.mark.parametrize(
    ("route", "fault", "message"),
    [
        ("info", HttpError(429), "rate limit"),
        ("info", DROP_CONNECTION, "connection to the Hub dropped"),
        ("file_metadata", HttpError(503), "Hub failed"),
        ("download", HttpError(403, "Expired"), "No permission"),
    ],
)
def test_download_failure_is_reported_and_a_retry_succeeds(hub, route, fault, message):
    hub.faults[route] = fault
    with pytest.raises(ToxPruneError, match=message):
        prune_hub_model()
    hub.faults.clear()
    assert prune_hub_model().report.ok


def test_unchanged_shards_are_copied_on_the_server(hub):
    output = prune_hub_model().output
    unchanged_names = list_unchanged_shards(hub, output)
    # The source gets a new commit, and the copies must still come from the pruned revision.
    hub.repos[SOURCE].commit_files(dict.fromkeys(unchanged_names, b"retrained"))
    assert push(output, REPO).copied == unchanged_names != []
    assert len(hub.uploaded) == len(list(output.glob("*.safetensors"))) - len(unchanged_names) > 0
    assert tiny.read_directory(output).items() <= hub.repos[REPO].files.items()


@pytest.mark.parametrize("failure", ["deleted", "gated", "other bytes", "copy fails"])
def test_shards_that_cannot_be_copied_are_uploaded(hub, failure):
    output = prune_hub_model().output
    repo = hub.repos[SOURCE]
    if failure == "deleted":
        del hub.repos[SOURCE]
    elif failure == "gated":
        repo.gated = True
    elif failure == "other bytes":
        repo.files.update({name: repo.files[name][::-1] for name in list_unchanged_shards(hub, output)})
    else:
        hub.handle_duplicate = lambda body, name: {"failed": [{"sha256": "0", "error": "Not found"}]}
    assert push(output, REPO).copied == []
    assert len(hub.uploaded) == len(list(output.glob("*.safetensors")))
    assert tiny.read_directory(output).items() <= hub.repos[REPO].files.items()


def test_prune_with_push_logs_plain_text(hub, tmp_path):
    hub.add_repo(REPO, {"model.safetensors": b"old"})
    process = prune_and_push("--replace", "--json")
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["push"]["copied"] == list_unchanged_shards(
        hub, tmp_path / "base-pruned"
    )
    assert "history still has" in process.stderr
    assert not any(marker in process.stderr for marker in ("\x1b", "%|"))


def test_invalid_token_fails_before_pruning(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    process = prune_and_push()
    assert process.returncode == 1 and "does not accept the token" in process.stderr
    assert "hf_expired" not in process.stdout + process.stderr
    assert hub.calls == ["info"] and not (tmp_path / "base-pruned").exists()


def test_failed_push_prints_a_working_retry_command(hub):
    hub.faults["commit"] = DROP_CONNECTION
    failed_process = prune_and_push("--public")
    assert failed_process.returncode == 1
    hub.faults.clear()
    assert run_toxprune(*failed_process.stderr.rpartition("toxprune ")[2].split()).returncode == 0
    assert "toxprune.json" in hub.repos[REPO].files and not hub.repos[REPO].private


def test_timeout_overflow_names_the_environment_variable():
    with pytest.raises(ToxPruneError, match="Lower HF_HUB_ETAG_TIMEOUT"), wrap_hub_errors("some/model"):
        raise OverflowError("timeout is too large")
