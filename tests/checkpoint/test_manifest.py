"""Stored manifests open without loss, and invalid ones raise a clear error."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toxprune_surgery import ToxPruneError, inspect
from toxprune_surgery.checkpoint.manifest import (
    MANIFEST_NAME,
    CorruptManifestError,
    FileRecord,
    Manifest,
    Origin,
    read_optional_manifest,
)
from toxprune_surgery.checkpoint.repository import ModelSource

# Releases wrote these files for tiny models, and later versions must still read them. Do not regenerate them.
FORMAT_1_PATH = Path(__file__).with_name("manifest_format_1.json")  # 0.1.0, with --pad-to 8
FORMAT_2_PATH = Path(__file__).with_name("manifest_format_2.json")  # 0.2.0, a second prune with --harden

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=5), children),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("manifest")


def parse_manifest(directory, content):
    (directory / MANIFEST_NAME).write_text(json.dumps(content))
    return Manifest.read(directory)


def load_format_2():
    return json.loads(FORMAT_2_PATH.read_text())


def list_slots(content):
    """Return `(parent, key)` for every value of a JSON object, at any depth."""
    nested = [slot for value in content.values() if isinstance(value, dict) for slot in list_slots(value)]
    return [(content, key) for key in content] + nested


def assert_contains(content, expected):
    """Assert that `content` has every value of `expected`, at any depth."""
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_contains(content[key], value)
        else:
            assert content[key] == value


def load_format_3(directory):
    return parse_manifest(directory, load_format_2()).to_json() | {"format": 3}


def test_format_1_opens_without_loss(directory):
    stored = json.loads(FORMAT_1_PATH.read_text())
    manifest = parse_manifest(directory, stored)
    assert stored["format"] == 1
    assert_contains(asdict(manifest), stored)
    assert (manifest.fitted_ids, manifest.fitted_tensors, manifest.hardening) == ([], [], None)
    assert (manifest.donor_id, manifest.origin) == (None, None)
    manifest.write(directory)
    assert Manifest.read(directory) == manifest


def test_format_2_with_hardening_opens_without_loss(directory):
    manifest = parse_manifest(directory, load_format_2())
    assert_contains(asdict(manifest), load_format_2())
    assert (manifest.low_rank_tensors, manifest.input_masks, manifest.gguf) == ([], [], None)
    assert (manifest.options["mask_input"], manifest.options["replacement"]) == (False, None)
    assert (manifest.fitted_ids, manifest.origin) == ([329, 332], Origin(None, None, 1))
    assert manifest.hardening["requests_before"] == {"replies": 16, "listed": 16, "garbled": 0}
    manifest.write(directory)
    assert Manifest.read(directory) == manifest


def test_format_3_requires_the_keys_that_migration_adds(directory):
    with pytest.raises(CorruptManifestError, match="mask_input"):
        parse_manifest(directory, load_format_2() | {"format": 3})
    content = load_format_3(directory)
    del content["low_rank_tensors"]
    with pytest.raises(CorruptManifestError, match="low_rank_tensors"):
        parse_manifest(directory, content)


def test_inspect_reports_the_hardening_of_format_2(tmp_path):
    shutil.copy(FORMAT_2_PATH, tmp_path / MANIFEST_NAME)
    assert "100.0%" in inspect(tmp_path).verdict


def test_optional_manifest_is_none_for_an_unpruned_model(tmp_path):
    assert read_optional_manifest(ModelSource.open(tmp_path)) is None
    manifest = parse_manifest(tmp_path, load_format_2())
    assert read_optional_manifest(ModelSource.open(tmp_path)) == manifest


@pytest.mark.parametrize(
    ("key", "value", "location"),
    [
        ("removed_ids", [3, -1], "removed_ids[1]"),
        ("fitted_ids", [True], "fitted_ids[0]"),
        ("source_rows", 0, "source_rows"),
        ("options", load_format_2()["options"] | {"pad_to": 0}, "options.pad_to"),
        ("options", load_format_2()["options"] | {"keep_ids": "no"}, "options.keep_ids"),
        ("options", load_format_2()["options"] | {"extra": 1}, "extra"),
        ("entries", {}, "broken"),
        ("files", {"config.json": {"size": 1}}, "blake3"),
        ("unexpected", 1, "unexpected"),
    ],
)
def test_invalid_value_is_named_in_the_error(directory, key, value, location):
    with pytest.raises(CorruptManifestError) as raised:
        parse_manifest(directory, load_format_2() | {key: value})
    assert location in str(raised.value)


@pytest.mark.parametrize("key", load_format_2())
def test_format_2_requires_every_key(directory, key):
    content = load_format_2()
    del content[key]
    with pytest.raises(CorruptManifestError, match=f"['`]{key}['`]"):
        parse_manifest(directory, content)


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff", b'{"format": 2', b"[" * 100_000], ids=len)
def test_file_without_a_json_object_is_rejected(directory, content):
    (directory / MANIFEST_NAME).write_bytes(content)
    with pytest.raises(CorruptManifestError):
        Manifest.read(directory)


@given(st.data(), json_values)
def test_parser_preserves_any_value_or_raises_a_clear_error(directory, data, value):
    content = load_format_3(directory)
    slots = list_slots(content)
    parent, key = slots[data.draw(st.integers(0, len(slots) - 1))]
    parent[key] = value
    try:
        manifest = parse_manifest(directory, content)
    except ToxPruneError as error:
        assert MANIFEST_NAME in str(error)
    else:
        # A float field converts an integer, which rounds it above 2**53.
        if type(value) is int and key in ("damage", "max_damage", "fraction"):
            parent[key] = float(value)
        assert manifest.to_json() == content


@given(
    removed_ids=st.lists(st.integers(min_value=0)),
    damage=st.floats(allow_nan=False),
    files=st.dictionaries(st.text(), st.builds(FileRecord, st.integers(min_value=0), st.text())),
    hardening=st.none() | st.dictionaries(st.text(), json_values, max_size=3),
)
def test_manifest_round_trips(directory, removed_ids, damage, files, hardening):
    manifest = parse_manifest(directory, load_format_2())
    manifest = replace(manifest, removed_ids=removed_ids, damage=damage, files=files, hardening=hardening)
    manifest.write(directory)
    assert Manifest.read(directory) == manifest
