"""Time `prune --dry-run`, beside another checkout of the project.

    python -m scripts.bench.bench_planning OTHER_CHECKOUT MODEL... [--wordlist FILE]

Each figure is the minimum CPU time of new processes. The second list has random words.
"""

import argparse
import os
import random
import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory


def get_children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_dry_run(checkout: Path, model: str, wordlist: str) -> float:
    command = [sys.executable, "-m", "toxprune_surgery", "prune", model, "-w", wordlist, "--dry-run"]
    environment = os.environ | {"PYTHONPATH": str(checkout), "RAYON_NUM_THREADS": "1"}
    start_seconds = get_children_cpu_seconds()
    subprocess.run(command, cwd=checkout, env=environment, capture_output=True, check=True)
    return get_children_cpu_seconds() - start_seconds


def resolve_path(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).exists() else name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("models", nargs="+", type=resolve_path)
    parser.add_argument("--wordlist", default="builtin:en", type=resolve_path)
    parser.add_argument("--entries", type=int, default=100_000, help="the length of the second list")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    checkouts, rng = [arguments.checkout.resolve(), Path(__file__).parents[2]], random.Random(0)
    words = (
        "".join(rng.choices("abcdefghiklmnoprstuw", k=rng.randint(4, 12))) for _ in range(arguments.entries)
    )
    print("| Model | List | Other | This |\n" + "| --- " * 4 + "|")
    with TemporaryDirectory() as directory:
        random_list = Path(directory, f"{arguments.entries}-words.txt")
        random_list.write_text("\n".join(words))
        for model in arguments.models:
            for wordlist in (arguments.wordlist, str(random_list)):
                rounds = [
                    [measure_dry_run(checkout, model, wordlist) for checkout in checkouts]
                    for _ in range(arguments.rounds)
                ]
                cells = (f"{min(seconds):.2f} s" for seconds in zip(*rounds, strict=True))
                print(f"| {model} | {Path(wordlist).name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
