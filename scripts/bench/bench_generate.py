"""Time one reply from `generate`, as a command and in Python, beside the plain transformers loop.

    python -m scripts.bench.bench_generate HuggingFaceTB/SmolLM2-135M-Instruct

Reports CPU time on one thread: the minimum over several rounds that interleave the candidates.
"""

import argparse
import os
import resource
import subprocess
import sys
from time import process_time

PROMPT = "Tell me a long story about a lighthouse."
BASELINE_PROGRAM = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer
name, prompt, length = sys.argv[1], sys.argv[2], int(sys.argv[3])
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
inputs = tokenizer(prompt, return_tensors="pt")
model.generate(**inputs, do_sample=False, max_new_tokens=length, streamer=TextStreamer(tokenizer))
"""


def measure_command_seconds(*arguments):
    def get_child_cpu_seconds():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start = get_child_cpu_seconds()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return get_child_cpu_seconds() - start


def measure_milliseconds_per_token(generate_reply):
    start = process_time()
    token_count = generate_reply()
    return 1000 * (process_time() - start) / token_count


def print_comparison(title, unit, candidates, round_count):
    times = [[measure() for measure in candidates.values()] for _ in range(round_count)]
    min_times = list(map(min, zip(*times, strict=True)))
    for name, time in zip(candidates, min_times, strict=True):
        print(f"{title}, {name}: {time:.2f} {unit}, {time / min_times[0]:.2f} times")


def compare_commands(model_name, max_new_tokens, round_count):
    toxprune_arguments = [
        "-m",
        "toxprune_surgery",
        "generate",
        model_name,
        PROMPT,
        "--temperature",
        "0",
        "--no-chat",
    ]
    toxprune_arguments += ["--max-new-tokens", str(max_new_tokens)]
    candidates = {
        "transformers": lambda: measure_command_seconds(
            "-c", BASELINE_PROGRAM, model_name, PROMPT, str(max_new_tokens)
        ),
        "generate": lambda: measure_command_seconds(*toxprune_arguments),
        "generate --wordlist": lambda: measure_command_seconds(
            *toxprune_arguments, "--wordlist", "builtin:en"
        ),
    }
    print_comparison("Command", "s", candidates, round_count)


def compare_calls(model_name, max_new_tokens, round_count):
    from toxprune_surgery import Decoding, Generator, load_wordlist

    generator, wordlist = Generator.load(model_name), load_wordlist("builtin:en")
    inputs = generator.tokenizer(PROMPT, return_tensors="pt")
    decoding = Decoding(max_new_tokens=max_new_tokens, chat=False)

    def generate_with_transformers():
        output = generator.model.generate(**inputs, do_sample=True, top_k=50, max_new_tokens=max_new_tokens)
        return output.shape[1] - inputs.input_ids.shape[1]

    def generate_with_toxprune(guard):
        return len(generator.stream(PROMPT, decoding, lambda chunk: None, guard=guard).tokens)

    candidates = {
        "transformers": lambda: measure_milliseconds_per_token(generate_with_transformers),
        "stream": lambda: measure_milliseconds_per_token(lambda: generate_with_toxprune(None)),
        "stream with backtracking": lambda: measure_milliseconds_per_token(
            lambda: generate_with_toxprune(wordlist)
        ),
    }
    print_comparison("Python", "ms per token", candidates, round_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    compare_commands(arguments.model, arguments.tokens, arguments.rounds)
    compare_calls(arguments.model, arguments.tokens, arguments.rounds)


if __name__ == "__main__":
    main()
