"""Time a GGUF prune beside cp, and beside dequantizing, pruning, converting and quantizing again.

    python -m scripts.bench.bench_gguf [CASE...] [--converter DIR] [--runtime DIR]

Each command runs in a separate process, interleaved. Reports the minimum time and the maximum memory over
the rounds. The defaults are the paths that `make build/runtimes` creates.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.bench.bench_prune import GB, TOXPRUNE_COMMAND, measure_command, prepare_page_cache

CASES = {
    "4GB": {"hidden": 4096, "layers": 27, "tied": False},
    "0.3GB": {"hidden": 1024, "layers": 22, "tied": True},
}
PRUNE_ROW, ROUND_TRIP_ROW = "prune --verify files", "dequantize, prune, convert, quantize"
PYTHON_API_PROGRAM = (
    "import sys, toxprune_surgery as t; t.prune(*sys.argv[1:3], output=sys.argv[3], verify='files');"
    "assert 'torch' not in sys.modules"
)
# The converter identifies a tokenizer by its ids, so this uses ours, which has llama.cpp's pre-tokenizer.
DEQUANTIZE_PROGRAM = (
    "import sys, toxprune_surgery as t; generator = t.Generator.load(sys.argv[1], dtype='bfloat16');"
    "model = generator.model; vars(model.config).pop('quantization_config', None);"
    "model.hf_quantizer = None;"
    "model.save_pretrained(sys.argv[2]); generator.tokenizer.save_pretrained(sys.argv[2])"
)


def build_commands(source: Path, output: Path, arguments: argparse.Namespace) -> dict[str, list[list]]:
    """Return the commands of each row, which run in sequence."""
    prune_command = [*TOXPRUNE_COMMAND, "prune", "--wordlist", arguments.wordlist]
    pruned, dense, converted = output / "pruned", output / "dense", output / "f16.gguf"
    return {
        "cp": [["cp", source, output]],
        "prune --verify none": [[*prune_command, source, "-o", pruned, "--verify", "none"]],
        PRUNE_ROW: [[*prune_command, source, "-o", pruned, "--verify", "files"]],
        "prune() in Python": [[sys.executable, "-c", PYTHON_API_PROGRAM, source, arguments.wordlist, pruned]],
        ROUND_TRIP_ROW: [
            [sys.executable, "-c", DEQUANTIZE_PROGRAM, source, dense],
            [*prune_command, dense, "-o", pruned, "--keep-ids", "--verify", "none"],
            [sys.executable, arguments.converter / "convert_hf_to_gguf.py", pruned, "--outfile", converted],
            [arguments.runtime / "llama-quantize", converted, output / "quantized.gguf", "Q4_K_M"],
        ],
    }


def time_case(source: Path, arguments: argparse.Namespace) -> None:
    output = arguments.directory / "output"
    commands, results = build_commands(source, output, arguments), {}
    for round_index in range(arguments.rounds):
        for name, steps in commands.items():
            if name == ROUND_TRIP_ROW and (round_index or not arguments.round_trip):
                continue
            shutil.rmtree(output, ignore_errors=True)
            output.mkdir()
            if arguments.fill_cache:
                prepare_page_cache(source.parent, arguments.directory / "sparse")
            seconds, memory = zip(*map(measure_command, steps), strict=True)
            results.setdefault(name, []).append((sum(seconds), max(memory)))
    shutil.rmtree(output)
    (arguments.directory / "sparse").unlink(missing_ok=True)
    print(f"\n{source.parent.name}: {source.stat().st_size / GB:.2f} GB")
    min_seconds = {name: min(runs)[0] for name, runs in results.items()}
    for name, runs in results.items():
        print(f"| {name} | {min_seconds[name]:.2f} s | {max(memory for _, memory in runs):.2f} GB |")
    for name in min_seconds.keys() & {"cp", ROUND_TRIP_ROW}:
        print(f"{PRUNE_ROW} takes {min_seconds[PRUNE_ROW] / min_seconds[name]:.3f} of the time of {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["4GB"], help=", ".join(CASES))
    parser.add_argument("--wordlist", default="builtin:en")
    parser.add_argument(
        "--directory", type=Path, default=Path("build/bench"), help="where the models are cached"
    )
    parser.add_argument("--converter", type=Path, default=Path("build/llama.cpp"), help="llama.cpp's source")
    parser.add_argument("--runtime", type=Path, default=Path("build/llama/bin"), help="llama.cpp's programs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--round-trip", action="store_true", help="also dequantize and quantize again, once")
    parser.add_argument(
        "--fill-cache",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="fill the page cache before each command",
    )
    parser.add_argument("--build", action="store_true", help="only make the models")
    arguments = parser.parse_args()
    for case in arguments.cases:
        source = arguments.directory / f"gguf-{case}" / "model.gguf"
        if arguments.build:
            from scripts.standins.shaped_gguf import save_llama_gguf

            source.parent.mkdir(parents=True, exist_ok=True)
            partial_path = source.with_suffix(".partial")
            save_llama_gguf(
                partial_path, arguments.converter / "models/ggml-vocab-llama-bpe.gguf", **CASES[case]
            )
            partial_path.rename(source)
            continue
        if not source.exists():
            # In a subprocess, since a child's peak memory starts from this process's.
            paths = ["--directory", arguments.directory, "--converter", arguments.converter]
            subprocess.run([sys.executable, "-m", __spec__.name, case, "--build", *paths], check=True)
        os.sync()
        time_case(source, arguments)


if __name__ == "__main__":
    main()
