"""Time prune and verify beside cp and the peers, each in a separate process, interleaved.

    python -m scripts.bench.bench_prune [CASE...] [--peer-python PATH]

Reports the minimum time and the maximum memory over the rounds. trimbed needs Python 3.12 and an older
transformers, so the vocabulary editors run only if --peer-python names an environment that has them.
"""

import argparse
import compileall
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

GB = 10**9
# A tokenizer and a Llama's shape. None is the real GPT-2.
CASES = {
    "100MB": ("mistral", {"hidden": 512, "layers": 6, "tied": False}),
    "gpt2": None,
    "embedding": ("xlm-r", {"hidden": 2048, "layers": 2, "tied": True}),
    "6.4GB": ("llama3", {"hidden": 3072, "layers": 28, "tied": True}),
    "25GB": ("llama3", {"hidden": 4608, "layers": 50, "tied": False}),
}
VERIFY_ROW = "verify --level files"
VOCABULARY_EDITORS = ("skeletoken", "trimbed")
# Each pair reports the time of a row divided by that of the fastest of the baseline rows.
RATIOS = (
    ("prune", ["transformers"]),
    ("prune", ["cp -r"]),
    ("prune --verify none", ["cp -r"]),
    ("prune --verify files", VOCABULARY_EDITORS),
)
PEER_SCRIPT = Path(__file__).with_name("bench_peers.py")
TOXPRUNE_COMMAND = [sys.executable, "-m", "toxprune_surgery"]
PYTHON_API_PROGRAM = (
    "import sys, toxprune_surgery as t; t.prune(*sys.argv[1:3], output=sys.argv[3], verify='none')"
)


def build_checkpoint(case: str, directory: Path) -> None:
    from huggingface_hub import snapshot_download

    from scripts.standins import shaped_models

    if shape := CASES[case]:
        shaped_models.save_llama(directory, shape[0], **shape[1])
    else:
        patterns = ["*.json", "*.txt", "model.safetensors"]
        shutil.copytree(snapshot_download("openai-community/gpt2", allow_patterns=patterns), directory)


@cache
def compile_package() -> None:
    """Write bytecode, as pip does. With PYTHONDONTWRITEBYTECODE, each process would compile the source."""
    compileall.compile_dir(Path(__file__).parents[2] / "toxprune_surgery", quiet=1)


def measure_command(command: list) -> tuple[float, float]:
    """Return wall seconds, and the peak resident GB of `command` and its children, with mapped files."""
    compile_package()
    with tempfile.TemporaryFile() as log, ThreadPoolExecutor(1) as executor:
        start = time.perf_counter()
        process = psutil.Popen(command, stdout=log, stderr=log)
        peak_future = executor.submit(monitor_peak_memory, process)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode()[-2000:]}")
    return seconds, max(peak_future.result(), usage.ru_maxrss * 1024) / GB


def monitor_peak_memory(process: psutil.Process) -> int:
    peak_bytes = 0
    with suppress(psutil.NoSuchProcess):
        while True:
            peak_bytes = max(
                peak_bytes, sum(member.memory_info().rss for member in (process, *process.children()))
            )
            time.sleep(0.05)
    return peak_bytes


def get_directory_bytes(source: Path) -> int:
    return sum(path.stat().st_size for path in source.iterdir())


def get_physical_memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def is_cacheable(source: Path) -> bool:
    return 3 * get_directory_bytes(source) < get_physical_memory_bytes()


def prepare_page_cache(source: Path, sparse_file: Path) -> None:
    """Give each command the same state: no free memory, as on a busy server, and `source` cached.

    A virtual machine may return free pages to its host within seconds, and touching one again is ten times
    as slow as writing it. That would favour whichever command starts writing soonest after a delete.
    """
    source_files = list(source.iterdir()) if is_cacheable(source) else []
    # Pages that were read twice are evicted after those of the sparse file.
    for path in source_files * 2:
        subprocess.run(["cat", path], stdout=subprocess.DEVNULL, check=True)
    # Only the appended range is read, since the rest may still be cached. A sparse file uses no disk space.
    with sparse_file.open("a+b") as file:
        file.truncate(file.tell() + psutil.virtual_memory().free)
        subprocess.run(["cat"], stdin=file, stdout=subprocess.DEVNULL, check=True)


def build_commands(
    source: Path, output: Path, manifest_path: Path, arguments: argparse.Namespace
) -> dict[str, list]:
    prune_command = [*TOXPRUNE_COMMAND, "prune", source, "--wordlist", arguments.wordlist, "--output", output]
    commands = {
        "cp -r": ["cp", "-r", source, output],
        "prune --verify none": [*prune_command, "--verify", "none"],
        "prune() in Python, no checks": [
            sys.executable,
            "-c",
            PYTHON_API_PROGRAM,
            source,
            arguments.wordlist,
            output,
        ],
        "prune --verify none --link": [*prune_command, "--verify", "none", "--link"],
        "prune --verify files": [*prune_command, "--verify", "files"],
        "prune": prune_command,
    }
    if is_cacheable(source):
        commands["transformers"] = [
            sys.executable,
            PEER_SCRIPT,
            "transformers",
            source,
            output,
            manifest_path,
        ]
        for peer in VOCABULARY_EDITORS if arguments.peer_python else ():
            commands[peer] = [arguments.peer_python, PEER_SCRIPT, peer, source, output, manifest_path]
    return {
        name: command for name, command in commands.items() if not arguments.only or name in arguments.only
    }


def time_case(source: Path, arguments: argparse.Namespace) -> None:
    output, manifest_path = arguments.directory / "output", arguments.directory / "ids.json"
    shutil.rmtree(output, ignore_errors=True)
    commands, results = build_commands(source, output, manifest_path, arguments), {}
    should_time_verify = not arguments.only or VERIFY_ROW in arguments.only
    if should_time_verify or commands.keys() & {
        "transformers",
        *VOCABULARY_EDITORS,
    }:  # they need an output, or its ids
        prune_command = [*TOXPRUNE_COMMAND, "prune", source, "-w", arguments.wordlist, "-o", output]
        measure_command([*prune_command, "--verify", "none", "--link"])
        shutil.copy(output / "toxprune.json", manifest_path)
        if should_time_verify:
            results[VERIFY_ROW] = [measure_command([*TOXPRUNE_COMMAND, "verify", output, "--level", "files"])]
        shutil.rmtree(output)
    for _ in range(arguments.rounds):
        for name, command in commands.items():
            shutil.rmtree(output, ignore_errors=True)
            prepare_page_cache(source, arguments.directory / "sparse")
            results.setdefault(name, []).append(measure_command(command))
    shutil.rmtree(output, ignore_errors=True)
    (arguments.directory / "sparse").unlink()
    print_results(source, results)


def print_results(source: Path, results: dict[str, list[tuple[float, float]]]) -> None:
    print(f"\n{source.name}: {get_directory_bytes(source) / GB:.2f} GB")
    min_seconds = {}
    for name, runs in results.items():
        seconds, memory = zip(*runs, strict=True)
        min_seconds[name] = min(seconds)
        print(f"| {name} | {min(seconds):.2f} s | {max(memory):.2f} GB | slowest {max(seconds):.2f} s |")
    for row_name, baseline_names in RATIOS:
        peer = min(min_seconds.keys() & baseline_names, key=min_seconds.get, default=None)
        if row_name in min_seconds and peer:
            print(f"{row_name} takes {min_seconds[row_name] / min_seconds[peer]:.2f} of the time of {peer}")
    sys.stdout.flush()


def time_wordlist_sizes(source: Path, directory: Path) -> None:
    rng = random.Random(0)
    print(f"\nLists of random words, on {source.name}")
    for entry_count in (10, 1000, 100_000):
        words = (
            "".join(rng.choices("abcdefghiklmnoprstuw", k=rng.randint(4, 12))) for _ in range(entry_count)
        )
        (directory / "list.txt").write_text("\n".join(words))
        program = "import sys, toxprune_surgery as t; t.plan(*sys.argv[1:])"
        plan_result = measure_command([sys.executable, "-c", program, source, directory / "list.txt"])
        dry_run_result = measure_command(
            [*TOXPRUNE_COMMAND, "prune", source, "-w", directory / "list.txt", "--dry-run"]
        )
        print(
            f"| {entry_count:,} | plan() {plan_result[0]:.2f} s "
            f"| --dry-run {dry_run_result[0]:.2f} s | {dry_run_result[1]:.2f} GB |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["gpt2", "6.4GB"], help=", ".join(CASES))
    parser.add_argument("--wordlist", default="builtin:en")
    parser.add_argument(
        "--directory", type=Path, default=Path("build/bench"), help="where the checkpoints are cached"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-python")
    parser.add_argument("--only", action="append", help="time only this row; repeats")
    parser.add_argument("--lists", action="store_true", help="time list sizes instead")
    parser.add_argument("--build", action="store_true", help="only make the checkpoints")
    arguments = parser.parse_args()
    for case in arguments.cases:
        source = arguments.directory / case
        if arguments.build:
            partial_directory = source.with_name(f"{case}.partial")
            shutil.rmtree(partial_directory, ignore_errors=True)
            build_checkpoint(case, partial_directory)
            partial_directory.rename(source)
            continue
        if not source.exists():
            # In a subprocess, since a child's peak memory starts from this process's.
            subprocess.run(
                [sys.executable, "-m", __spec__.name, case, "--build", "--directory", arguments.directory],
                check=True,
            )
        os.sync()
        if arguments.lists:
            time_wordlist_sizes(source, arguments.directory)
        else:
            time_case(source, arguments)


if __name__ == "__main__":
    main()
