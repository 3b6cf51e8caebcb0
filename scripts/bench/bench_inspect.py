"""Time `inspect --source --text` against a transformers script that prints the same.

    python -m scripts.bench.bench_inspect PRUNED_DIRECTORY SOURCE

Reports CPU time from start to exit: the minimum over three rounds that interleave the candidates.
"""

import sys
from functools import partial

from scripts.bench.bench_generate import measure_command_seconds, print_comparison

SENTENCE = "What the heck, the assistant met the class."
BASELINE_PROGRAM = """
import sys
from transformers import AutoTokenizer
pruned, source = map(AutoTokenizer.from_pretrained, sys.argv[1:3])
print(sorted(source.get_vocab().keys() - pruned.get_vocab().keys()))
print(source.tokenize(sys.argv[3]), pruned.tokenize(sys.argv[3]))
"""

if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    pruned_directory, source = sys.argv[1:]
    measure_inspect = partial(measure_command_seconds, "-m", "toxprune_surgery", "inspect", pruned_directory)
    candidates = {
        "two AutoTokenizers": partial(
            measure_command_seconds, "-c", BASELINE_PROGRAM, pruned_directory, source, SENTENCE
        ),
        "inspect --source --text": partial(measure_inspect, "--source", source, "--text", SENTENCE),
        "inspect": measure_inspect,
    }
    print_comparison("Command", "s", candidates, round_count=3)
