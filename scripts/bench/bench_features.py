"""Time each feature through the CLI and through Python, on a small and a large input.

    python -m scripts.bench.bench_features [--only FEATURE] [--rounds N]

Each command runs in a new process, so the times include imports. A prune is verified at the level `files`,
on the checkpoints of `bench_prune` and `bench_gguf`; run those once first. Hardening is in docs/results.md.
"""

import argparse
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from scripts.bench.bench_prune import TOXPRUNE_COMMAND, measure_command, prepare_page_cache

AUDITED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHON_PROGRAM = "import toxprune_surgery; toxprune_surgery.{}({!r}, **{!r})"


class Call(NamedTuple):
    """A command, which is also the name of the Python function."""

    command: str
    model: str
    options: dict

    def build_cli_command(self) -> list[str]:
        arguments = [*TOXPRUNE_COMMAND, self.command, self.model]
        for name, value in self.options.items():
            arguments += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        return arguments

    def build_python_command(self) -> list[str]:
        return [sys.executable, "-c", PYTHON_PROGRAM.format(*self)]


def build_calls(directory: Path, output: Path) -> dict[str, list[Call]]:
    """Return the small and the large call of each feature."""
    names_path, ids_path = directory / "names.txt", directory / "token_ids.txt"
    names_path.write_text("Apple\nTarget\nShell\nRed Bull\nAmazon\nOracle\n")
    ids_path.write_text("\n".join(map(str, range(30_000, 31_000, 10))))

    def build_prune_calls(models=("gpt2", "6.4GB"), **options) -> list[Call]:
        options |= {"output": str(output), "verify": "files"}
        return [Call("prune", str(directory / model), options) for model in models]

    def build_audit_calls(**options) -> list[Call]:
        options |= {"wordlist": "builtin:en", "samples": 1, "max_new_tokens": 16}
        return [
            Call("audit", AUDITED_MODEL, options | {"limit": count, "request_count": count})
            for count in (4, 64)
        ]

    return {
        "prune": build_prune_calls(wordlist="builtin:en"),
        "mask-input": build_prune_calls(wordlist="builtin:en", mask_input=True),
        "case-sensitive": build_prune_calls(wordlist=str(names_path), case_sensitive=True),
        "script": build_prune_calls(wordlist="script:Han"),
        "emoji": build_prune_calls(wordlist="builtin:emoji"),
        "token-ids": build_prune_calls(token_ids=str(ids_path)),
        "gguf": build_prune_calls(("gguf-0.3GB/model.gguf", "gguf-4GB/model.gguf"), wordlist="builtin:en"),
        "audit": build_audit_calls(),
    }


def measure_seconds(command: list[str], model: str, output: Path) -> float:
    if (path := Path(model)).exists():
        prepare_page_cache(path if path.is_dir() else path.parent, output.with_name("sparse"))
    seconds, _ = measure_command(command)
    shutil.rmtree(output, ignore_errors=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--directory", type=Path, default=Path("build/bench"), help="where the models are")
    parser.add_argument("--rounds", type=int, default=2, help="the minimum time is reported")
    parser.add_argument("--only", action="append", help="time only this feature; repeats")
    arguments = parser.parse_args()
    output = arguments.directory / "output"
    shutil.rmtree(output, ignore_errors=True)
    print("| Feature | Small, CLI | Small, Python | Large, CLI | Large, Python |")
    for feature, calls in build_calls(arguments.directory, output).items():
        if arguments.only and feature not in arguments.only:
            continue
        commands = [
            (command, call.model)
            for call in calls
            for command in (call.build_cli_command(), call.build_python_command())
        ]
        rounds = [
            [measure_seconds(command, model, output) for command, model in commands]
            for _ in range(arguments.rounds)
        ]
        cells = (f"{min(seconds):.1f} s" for seconds in zip(*rounds, strict=True))
        print(f"| {feature} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
