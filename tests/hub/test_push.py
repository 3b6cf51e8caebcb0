"""Test `push` with the real huggingface_hub client against a mock Hub on loopback."""

import json
import shutil
import socket
import traceback

import pytest
import tiny
from fake_hub import (
    DROP_CONNECTION,
    DROP_CONNECTION_AFTER_HANDLING,
    TOKEN,
    HttpError,
    run_toxprune,
    serve_fake_hub,
)
from hf_xet import hash_files
from huggingface_hub import constants, snapshot_download
from huggingface_hub.hf_api import RepoFile

from toxprune_surgery import CheckFailed, ToxPruneError, WordList, prune, push, verify
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.hub.commit import find_identical_files
from toxprune_surgery.hub.push import check_destination

REPO = "me/clean"
EXISTING_FILES = {
    "pytorch_model.bin": b"old weights",
    "vocab.json": b"{}",
    "onnx/model.onnx": b"x",
    "LICENSE": b"old",
}


@pytest.fixture
def hub(tmp_path):
    with serve_fake_hub(tmp_path / "home") as hub:
        yield hub


@pytest.fixture(scope="module")
def pruned_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("push")
    source = tiny.save_checkpoint(directory / "source", shard_size="24KB")
    return prune(source, WordList(tiny.WORDS), output=directory / "out", verify="files").output


@pytest.fixture
def editable_copy(pruned_directory, tmp_path):
    return shutil.copytree(pruned_directory, tmp_path / "copy")


def get_model_files(hub):
    return {name: data for name, data in hub.repos[REPO].files.items() if name != ".gitattributes"}


def test_push_creates_private_repo_with_one_verified_commit(hub, pruned_directory):
    result = push(pruned_directory, REPO)
    repo = hub.repos[REPO]
    assert (result.url, result.commit) == (f"{hub.url}/{REPO}", repo.head)
    assert repo.private and result.private and hub.calls.count("commit") == 1
    assert get_model_files(hub) == tiny.read_directory(pruned_directory)
    assert verify(snapshot_download(REPO), level="files").ok


@pytest.mark.parametrize("name", ["clean", "{}/me/clean/"])
def test_push_accepts_public_flag_bare_name_and_url(hub, pruned_directory, name):
    assert not push(pruned_directory, name.format(hub.url), public=True).private
    assert not hub.repos[REPO].private


def test_push_keeps_visibility_of_existing_repo(hub, pruned_directory):
    hub.add_repo(REPO)
    with pytest.raises(ToxPruneError, match="exists and is private"):
        push(pruned_directory, REPO, public=True)
    hub.add_repo(REPO, private=False)
    assert not push(pruned_directory, REPO).private


@pytest.mark.parametrize("damage", ["flip a bit", "add a file"])
def test_push_rejects_corrupt_model_before_any_request(hub, editable_copy, damage):
    shard = min(editable_copy.glob("*.safetensors"))
    data = shard.read_bytes()
    (shard if damage == "flip a bit" else editable_copy / ".env").write_bytes(
        data[:-1] + bytes([data[-1] ^ 1])
    )
    with pytest.raises(CheckFailed):
        push(editable_copy, REPO)
    assert hub.calls == []


def test_push_uploads_edited_card_and_rejects_invalid_card(hub, editable_copy):
    card = editable_copy / "README.md"
    card.write_bytes("Größe".encode("cp1252"))
    with pytest.raises(ToxPruneError, match=r"README\.md is not UTF-8"):
        push(editable_copy, REPO)
    card.write_text("---\nlicense: mine\n---\n")
    hub.faults["validate"] = HttpError(400, '"license" must be one of')
    with pytest.raises(ToxPruneError, match=r"metadata at the top of README\.md.*license"):
        push(editable_copy, REPO)
    assert not hub.uploaded and REPO not in hub.repos
    hub.faults.clear()
    push(editable_copy, REPO)
    assert get_model_files(hub)["README.md"] == card.read_bytes()


@pytest.mark.parametrize(
    "existing_files", [EXISTING_FILES, {"tekken.json": b"{}"}, {".gitignore": b"config.json"}]
)
def test_replace_is_required_to_delete_existing_files(hub, pruned_directory, existing_files):
    repo = hub.add_repo(REPO, existing_files)
    for attempt in (lambda: check_destination(REPO), lambda: push(pruned_directory, REPO)):
        with pytest.raises(ToxPruneError, match="--replace"):
            attempt()
    assert push(pruned_directory, REPO, replace=True).deleted == sorted(existing_files)
    assert len(repo.history) == 3 and ".gitattributes" in repo.files
    assert get_model_files(hub) == tiny.read_directory(pruned_directory)


def test_push_keeps_documents_without_replace(hub, pruned_directory):
    hub.add_repo(REPO, {"README.md": b"Soon", "logo.png": b"png"})
    assert push(pruned_directory, REPO).overwritten == ["README.md"]
    assert get_model_files(hub) == tiny.read_directory(pruned_directory) | {"logo.png": b"png"}


@pytest.mark.parametrize("edited_pattern", ["README.md", "*.safetensors"])
def test_push_is_idempotent_and_keeps_remote_edits(hub, pruned_directory, edited_pattern):
    first = push(pruned_directory, REPO)
    second = push(pruned_directory, REPO)
    assert (second.commit, second.uploaded, hub.calls.count("commit")) == (first.commit, [], 1)
    path = min(pruned_directory.glob(edited_pattern))
    hub.repos[REPO].commit_files({path.name: path.read_bytes()[::-1]})
    with pytest.raises(ToxPruneError, match="--replace"):
        push(pruned_directory, REPO)
    assert push(pruned_directory, REPO, replace=True).uploaded == [path.name]


def test_find_identical_files_compares_xet_hash(tmp_path):
    (tmp_path / "a").write_bytes(b"weights")
    remote = {"a": RepoFile(path="a", size=7, oid="0", xetHash=hash_files([str(tmp_path / "a")])[0].hash)}
    assert find_identical_files(tmp_path, ["a"], remote) == ["a"]
    (tmp_path / "a").write_bytes(b"Weights")
    assert find_identical_files(tmp_path, ["a"], remote) == []


def test_push_reports_file_missing_from_commit(hub, pruned_directory):
    def drop_config():
        if "commit" in hub.calls:
            del hub.repos[REPO].files["config.json"]

    hub.faults["tree"] = drop_config
    with pytest.raises(ToxPruneError, match=r"left 'config\.json' out"):
        push(pruned_directory, REPO)


RATE_LIMIT = HttpError(429, headers={"RateLimit": '"api";r=0;t=42'})


@pytest.mark.parametrize(
    ("route", "fault", "message"),
    [
        ("info", RATE_LIMIT, "rate limit.*42 seconds"),
        ("create", HttpError(403, f"Not for {TOKEN}"), "No permission"),
        ("create", DROP_CONNECTION_AFTER_HANDLING, "connection to the Hub dropped"),
        ("preupload", HttpError(429), "rate limit"),
        ("commit", HttpError(403, "Add credit", "StorageLimitReached"), "storage quota.*is full"),
        ("batch", HttpError(403, "Private repository storage limit reached"), "storage quota.*is full"),
        ("store", DROP_CONNECTION, "connection to the Hub dropped"),
        ("store", HttpError(503, "Busy"), "Hub failed.*503"),
        ("commit", DROP_CONNECTION, "connection to the Hub dropped"),
        ("commit", DROP_CONNECTION_AFTER_HANDLING, "connection to the Hub dropped"),
    ],
)
def test_push_explains_failure_and_succeeds_on_retry(hub, pruned_directory, route, fault, message):
    hub.faults[route] = fault
    with pytest.raises(ToxPruneError, match=message) as error_info:
        push(pruned_directory, REPO)
    assert TOKEN not in "".join(traceback.format_exception(error_info.value))
    assert REPO not in hub.repos or get_model_files(hub) in ({}, tiny.read_directory(pruned_directory))
    hub.faults.clear()
    push(pruned_directory, REPO)
    assert get_model_files(hub) == tiny.read_directory(pruned_directory) and len(hub.repos[REPO].history) == 2
    assert len(hub.uploaded) == len(list(pruned_directory.glob("*.safetensors")))


@pytest.mark.parametrize(("id_token", "cause"), [("", "no OIDC id token"), ("a.b.c", "HTTP 400.*publisher")])
def test_failed_oidc_login_names_the_cause(hub, pruned_directory, monkeypatch, id_token, cause):
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    monkeypatch.setenv("HF_OIDC_RESOURCE", REPO)
    monkeypatch.setenv("HF_OIDC_ID_TOKEN", id_token)
    for run_command in (lambda: push(pruned_directory, REPO), lambda: ModelSource.open(REPO)):
        with pytest.raises(ToxPruneError, match=f"OIDC login failed.*{cause}"):
            run_command()


def test_push_does_not_overwrite_concurrent_commit(hub, pruned_directory):
    repo = hub.add_repo(REPO)
    hub.faults["validate"] = lambda: repo.commit_files({"config.json": b"theirs"})
    with pytest.raises(ToxPruneError, match="changed during the push"):
        push(pruned_directory, REPO)
    assert get_model_files(hub) == {"config.json": b"theirs"}


def test_push_uploads_nothing_to_concurrently_created_repo(hub, pruned_directory):
    hub.faults["create"] = lambda: hub.add_repo(REPO, private=False)
    with pytest.raises(ToxPruneError, match="already created"):
        push(pruned_directory, REPO)
    assert hub.uploaded == []


@pytest.mark.parametrize(
    ("token", "message"),
    [
        ("", "No Hugging Face token"),
        ("hf_expired", "does not accept the token"),
        ("hf_expired\x0bx", "invalid character"),
        ("“hf_expired”", "invalid character"),
    ],
)
def test_invalid_token_is_reported_and_redacted(hub, monkeypatch, token, message):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(ToxPruneError, match=message) as error_info:
        check_destination(REPO)
    assert "expired" not in "".join(traceback.format_exception(error_info.value))


def test_push_uses_stored_login_token(hub, pruned_directory, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "token").write_text(TOKEN + "\n")
    assert push(pruned_directory, REPO).uploaded


def build_scoped_token(name, *permissions):
    return {
        "role": "fineGrained",
        "fineGrained": {"scoped": [{"entity": {"name": name}, "permissions": permissions}]},
    }


@pytest.mark.parametrize(
    ("access", "repo", "message"),
    [
        ({"role": "read"}, REPO, "read-only"),
        ({"role": "read"}, "me/existing", "No permission"),
        ({"role": "write"}, "strangers/clean", "may not create repos in strangers"),
        (build_scoped_token("me", "repo.content.read"), REPO, "no write permission"),
        (build_scoped_token("team", "repo.write"), REPO, "no write permission"),
        ({"role": "write"}, "a/b/c", "not a Hub repo id"),
    ],
)
def test_check_destination_detects_missing_permission(hub, access, repo, message):
    hub.access = access
    hub.add_repo("me/existing")
    with pytest.raises(ToxPruneError, match=message):
        check_destination(repo)
    assert list(hub.repos) == ["me/existing"]


def test_scoped_token_can_push_to_its_organization(hub, pruned_directory):
    hub.access, hub.orgs = build_scoped_token("Team", "repo.write"), [{"name": "team", "roleInOrg": "write"}]
    assert push(pruned_directory, "team/clean").repo in hub.repos


def test_check_destination_reports_offline_mode_and_unreachable_hub(hub, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ToxPruneError, match="HF_HUB_OFFLINE"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        check_destination(REPO)
    with socket.socket() as unlistening_socket, pytest.raises(ToxPruneError, match="Cannot reach the Hub"):
        unlistening_socket.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}")
        check_destination(REPO)


def test_cli_prints_one_json_object_and_plain_log(hub, pruned_directory):
    hub.add_repo(REPO, EXISTING_FILES)
    rejected_process = run_toxprune("push", pruned_directory, REPO)
    assert (rejected_process.returncode, rejected_process.stdout) == (
        1,
        "",
    ) and "Traceback" not in rejected_process.stderr
    process = run_toxprune("push", pruned_directory, REPO, "--replace", "--json")
    assert json.loads(process.stdout)["deleted"] == sorted(EXISTING_FILES)
    assert "history still has" in process.stderr
    assert not any(marker in process.stderr for marker in ("\x1b", "%|", TOKEN))
    assert "already holds this model" in run_toxprune("push", pruned_directory, REPO).stdout


@pytest.fixture
def pruned_from_hub(hub, tmp_path):
    source = tiny.save_checkpoint(tmp_path / "source", shard_size="24KB", num_hidden_layers=6)
    hub.add_repo("maker/base", tiny.read_directory(source))
    return prune("maker/base", WordList(tiny.WORDS), output=tmp_path / "out", verify="files").output


def test_push_uploads_shards_when_renamed_source_rejects_copy(hub, pruned_from_hub):
    hub.repos["maker/new"], hub.renamed["maker/base"] = hub.repos.pop("maker/base"), "maker/new"
    hub.faults["duplicate"] = HttpError(403, "Copying is not allowed")
    assert push(pruned_from_hub, REPO).copied == []
    assert "duplicate" in hub.calls and get_model_files(hub) == tiny.read_directory(pruned_from_hub)


def test_gated_model_requires_private_or_gated_target(hub, pruned_from_hub):
    hub.repos["maker/base"].gated = True
    hub.add_repo("me/open", private=False)
    for repo, public in ((REPO, True), ("me/open", False)):
        with pytest.raises(ToxPruneError, match="maker/base is gated"):
            push(pruned_from_hub, repo, public=public)
    assert not hub.uploaded and REPO not in hub.repos
    hub.add_repo("me/gated", private=False, gated=True)
    assert push(pruned_from_hub, "me/gated").uploaded and push(pruned_from_hub, REPO).private


def test_gated_local_source_is_detected_from_card(hub, editable_copy):
    (editable_copy / "README.md").write_text("---\nextra_gated_prompt: Agree first\n---\n")
    with pytest.raises(ToxPruneError, match="source is gated"):
        push(editable_copy, REPO, public=True)
