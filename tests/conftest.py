import subprocess
import sys

import pytest
import tiny
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def wordlist(tmp_path_factory):
    path = tmp_path_factory.mktemp("list") / "words.txt"
    path.write_text("\n".join(tiny.WORDS), "utf-8")
    return path


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A sharded Llama with an untied head and a chat template. It is shared, so copy it before editing."""
    return tiny.save_checkpoint(
        tmp_path_factory.mktemp("source"), tiny.build_tokenizer(chat=True), shard_size="25KB"
    )


@pytest.fixture
def toxprune(tmp_path):
    """A function that runs the CLI in a subprocess."""

    def run_cli(*arguments, **settings):
        command = [sys.executable, "-m", "toxprune_surgery", *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, **settings)
        assert "Traceback" not in process.stderr
        return process

    return run_cli


@pytest.fixture
def small_hardening_config(monkeypatch):
    """Reduce the sample sizes of hardening, so that a test is fast."""
    from hardening_support import SMALL_CONFIG

    monkeypatch.setattr("toxprune_surgery.hardening.config.DEFAULT_CONFIG", SMALL_CONFIG)
