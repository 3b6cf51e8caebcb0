"""The metadata in use describes the installed version of transformers."""

import json
from importlib.metadata import version

import pytest
from huggingface_hub import constants

from toxprune_surgery import ToxPruneError
from toxprune_surgery.checkpoint import transformers_metadata

RECORDED_METADATA = json.loads(transformers_metadata.METADATA_PATH.read_text("utf-8"))
INSTALLED_VERSION = version("transformers")
load_uncached_metadata = transformers_metadata.load_transformers_metadata.__wrapped__


@pytest.fixture
def recorded_path(tmp_path, monkeypatch):
    """A metadata file that was recorded for another version. The cache is empty."""
    path = tmp_path / "recorded.json"
    path.write_text(json.dumps({"transformers": "5.0.0", "models": {}}))
    monkeypatch.setattr(transformers_metadata, "METADATA_PATH", path)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return path


def break_introspection(monkeypatch):
    monkeypatch.setattr(transformers_metadata, "_INTROSPECTION_MODULE", "missing_module")


def test_recorded_version_needs_no_introspection(recorded_path, monkeypatch):
    recorded_path.write_text(json.dumps({"transformers": INSTALLED_VERSION}))
    break_introspection(monkeypatch)
    assert load_uncached_metadata() == {"transformers": INSTALLED_VERSION}


def test_other_version_is_introspected_once_and_replaces_a_corrupt_cache(recorded_path, monkeypatch):
    cache_path = transformers_metadata._get_cache_path(INSTALLED_VERSION)
    cache_path.parent.mkdir(parents=True)
    cache_path.write_text('{"transformers": ')
    metadata = load_uncached_metadata()
    assert metadata["transformers"] == INSTALLED_VERSION
    assert metadata["models"]["gpt2"]["defaults"]["eos_token_id"] == 50256
    if RECORDED_METADATA["transformers"] == INSTALLED_VERSION:
        stale_sections = [name for name in metadata if metadata[name] != RECORDED_METADATA[name]]
        assert not stale_sections, "Run scripts/release/update_transformers_metadata.py."
    break_introspection(monkeypatch)
    assert load_uncached_metadata() == metadata


def test_failed_introspection_names_the_recorded_version(recorded_path, monkeypatch):
    break_introspection(monkeypatch)
    with pytest.raises(ToxPruneError, match=r"missing_module.*pip install transformers==5\.0\.0"):
        load_uncached_metadata()
