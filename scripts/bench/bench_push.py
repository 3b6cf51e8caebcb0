"""Time `toxprune push` beside `hf upload` and transformers' `push_to_hub`, on a loopback Hub.

    PYTHONPATH=tests/support python -m scripts.bench.bench_push openai-community/gpt2

The model is sharded and served as a Hub source first. Times are the client's CPU seconds. Loopback
costs no bandwidth, so read the bytes sent beside them.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from fake_hub import serve_fake_hub
from transformers import AutoModelForCausalLM, AutoTokenizer

from toxprune_surgery import prune

SOURCE_REPO, TARGET_REPO, ROUND_COUNT = "acme/base", "me/clean", 3
BASELINE_PROGRAM = """import sys, transformers as t
directory, repo, size = sys.argv[1:]
t.AutoModelForCausalLM.from_pretrained(directory).push_to_hub(repo, max_shard_size=size)
t.AutoTokenizer.from_pretrained(directory).push_to_hub(repo)"""


def get_child_cpu_seconds() -> float:
    return os.times().children_user + os.times().children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--shard-size", default="100MB")
    arguments = parser.parse_args()
    with TemporaryDirectory() as work_directory:
        source, pruned, bin_directory = (
            Path(work_directory, "source"),
            Path(work_directory, "pruned"),
            Path(sys.executable).parent,
        )
        AutoTokenizer.from_pretrained(arguments.model).save_pretrained(source)
        AutoModelForCausalLM.from_pretrained(arguments.model).save_pretrained(
            source, max_shard_size=arguments.shard_size
        )
        commands = {
            "toxprune push": [bin_directory / "toxprune", "push", pruned, TARGET_REPO],
            "hf upload": [bin_directory / "hf", "upload", TARGET_REPO, pruned, "."],
            "push_to_hub": [
                sys.executable,
                "-c",
                BASELINE_PROGRAM,
                pruned,
                TARGET_REPO,
                arguments.shard_size,
            ],
        }
        results = {name: [] for name in commands}
        with serve_fake_hub(Path(work_directory, "home")) as hub:
            hub.add_repo(SOURCE_REPO, {path.name: path.read_bytes() for path in source.iterdir()})
            prune(SOURCE_REPO, "builtin:en", output=pruned, verify="files")
            for name, command in [*commands.items()] * ROUND_COUNT:
                hub.repos.pop(TARGET_REPO, None)
                hub.uploaded.clear()
                start = get_child_cpu_seconds()
                subprocess.run(command, check=True, capture_output=True)
                results[name].append((get_child_cpu_seconds() - start, sum(map(len, hub.uploaded))))
    for name, runs in results.items():
        seconds, uploaded_bytes = min(runs)
        print(f"{name:14} {seconds:5.1f} s {uploaded_bytes / 1e6:6.0f} MB of weights sent")


if __name__ == "__main__":
    main()
