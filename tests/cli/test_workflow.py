"""The commands in the sample GitHub workflow run unmodified."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import yaml
from fake_hub import serve_fake_hub

WORKFLOW_PATH = Path(__file__).parents[2] / "configs" / "github-workflow.yml"
CONFIG_TEXT = """
model = "my model"
wordlist = ["$words.txt", "builtin:en"]
verify = "files"
[audit]
limit = 4
samples = 2
request-count = 8
max-new-tokens = 2
"""


@pytest.mark.parametrize(("max_rate_line", "expected_exit_code"), [("max-rate = 0.9", 0), ("", 2)])
def test_workflow_pushes_only_with_max_rate(tmp_path, max_rate_line, expected_exit_code):
    steps = yaml.safe_load(WORKFLOW_PATH.read_text())["jobs"]["prune"]["steps"]
    commands = [step["run"] for step in steps if "run" in step and step["name"] != "Install"]
    tiny.save_checkpoint(tmp_path / "my model")
    (tmp_path / "$words.txt").write_text("\n".join(tiny.WORDS))
    (tmp_path / "my job.toml").write_text(CONFIG_TEXT + max_rate_line)
    job_environment = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RUNNER_TEMP": str(tmp_path),
        "GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md"),
        "CONFIG": "my job.toml",
        "REPO": "me/clean",
        "REPLACE": "yes",
    }
    with serve_fake_hub(tmp_path / "home") as hub:
        repo = hub.add_repo("me/clean", {"pytorch_model.bin": b"old"})
        process = subprocess.run(
            ["bash", "-ec", "\n".join(commands)], cwd=tmp_path, env=os.environ | job_environment
        )
    assert process.returncode == expected_exit_code
    expected_files = (
        {"pytorch_model.bin"} if expected_exit_code else tiny.read_directory(tmp_path / "pruned").keys()
    )
    assert (tmp_path / "pruned" / "toxprune-audit.json").exists()
    assert repo.files.keys() - {".gitattributes"} == expected_files
    assert "## Audit of" in (tmp_path / "summary.md").read_text() and (tmp_path / "audit.html").exists()
