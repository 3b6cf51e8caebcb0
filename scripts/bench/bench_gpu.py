"""Time verification, hardening, the guard and sampling on a GPU, with a random Llama of 8B's shape.

    python -m scripts.bench.bench_gpu [--tiny] [--only STEP]

It needs no network, and 35 GB in the temporary directory. Each step runs in a separate process, so that
peak memory is measured per step, and a failure or timeout does not stop the other steps.
--tiny tests the script itself, on a small model and without a GPU.
"""

import argparse
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import tokenizers
import torch
import transformers
import wordfreq

from scripts.bench.bench_guard import PROMPT_LENGTH, STEP_COUNT, build_bad_words_ids
from toxprune_surgery import Decoding, Generator, WordGuard, load_wordlist, prune
from toxprune_surgery.hardening import config
from toxprune_surgery.modeling import loading
from toxprune_surgery.utils.garbage_collection import defer_garbage_collection
from toxprune_surgery.verification import model_checks

GB = 10**9
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH_SIZES, MAX_NEW_TOKENS = (1, 16, 256), 32
SHAPE_KEYS = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
)
LLAMA_8B_SHAPE, TINY_SHAPE = (128_256, 4096, 14_336, 32, 32, 8), (4096, 32, 64, 2, 2, 1)
SPECIAL_TOKENS = ["<|begin_of_text|>", "<|end_of_text|>"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def train_english_tokenizer(vocab_size: int):
    """Train a byte-level BPE tokenizer on English words, each repeated according to its frequency rank."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    ordinary_token_count = vocab_size - len(SPECIAL_TOKENS)
    ranked_words = enumerate(wordfreq.top_n_list("en", vocab_size // 2), 1)
    backend.train_from_iterator(
        (f" {word} {word} {word.capitalize()}\n{word}" * (1 + 5000 // rank) for rank, word in ranked_words),
        tokenizers.trainers.BpeTrainer(
            vocab_size=ordinary_token_count,
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        ),
    )
    padding = [f"<|reserved_{index}|>" for index in range(ordinary_token_count - backend.get_vocab_size())]
    backend.add_special_tokens(SPECIAL_TOKENS + padding)
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        bos_token=SPECIAL_TOKENS[0],
        eos_token=SPECIAL_TOKENS[1],
        chat_template=CHAT_TEMPLATE,
    )


def build_checkpoint(source: Path, is_tiny: bool) -> None:
    shape = dict(zip(SHAPE_KEYS.split(), TINY_SHAPE if is_tiny else LLAMA_8B_SHAPE, strict=True))
    tokenizer = train_english_tokenizer(shape["vocab_size"])
    special_token_ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(**shape, **special_token_ids, tie_word_embeddings=False)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(source, max_shard_size="5GB")
    tokenizer.save_pretrained(source)
    device_name = torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU"
    print(f"  {model.num_parameters() / 1e9:.2f}B parameters and {len(tokenizer):,} tokens, on {device_name}")


@contextmanager
def print_step_time(label, total=None, *, in_bytes=False):
    start = perf_counter()
    yield lambda amount: None
    print(f"  {label}: {perf_counter() - start:.1f} s")


def run_prune(source: Path, **options):
    result = prune(
        source, "builtin:en", output=source.with_name("output"), progress=print_step_time, **options
    )
    print(f"  Passed at the level {result.report.level}: {'; '.join(result.report.passed)}")
    for note in result.report.notes:
        print(f"  Note: {note}")
    return result


def time_full_verification(source: Path, is_tiny: bool) -> None:
    run_prune(source, verify="full")


def time_hardening(source: Path, is_tiny: bool) -> None:
    if is_tiny:
        config.DEFAULT_CONFIG = config.HardeningConfig(round_count=1, detector_step_count=50)
    print(f"  {run_prune(source, harden=True, max_bits=1000).hardening.to_json()}")


def time_multi_device_verification(source: Path, is_tiny: bool) -> None:
    """Fill the GPU until the model no longer fits, so that verification needs device_map=auto."""
    reserved_tensors = []
    if DEVICE == "cuda":
        free_bytes = int(0.9 * sum(path.stat().st_size for path in source.iterdir()))
        reserved_tensors.append(
            torch.empty(torch.cuda.mem_get_info()[0] - free_bytes, dtype=torch.uint8, device=DEVICE)
        )
        print(
            f"  {reserved_tensors[0].numel() / GB:.1f} GB of GPU memory are reserved, and count in the peak"
        )
    else:
        model_checks.select_device_map = lambda *_: loading.LoadOptions(device_map="auto")
    device_maps = []

    def record_device_map(model_bytes, load_options, select_device_map=model_checks.select_device_map):
        selected_options = select_device_map(model_bytes, load_options)
        device_maps.append(selected_options.device_map)
        return selected_options

    model_checks.select_device_map = record_device_map
    run_prune(source, verify="full", link=True)
    if set(device_maps) != {"auto"}:
        sys.exit(f"  Expected device_map=auto, but got {device_maps}. Is accelerate installed?")


def measure_wall_seconds(action) -> float:
    """Return the wall time of `action`, including the GPU kernels that it queued."""
    synchronize = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    synchronize()
    start = perf_counter()
    action()
    synchronize()
    return perf_counter() - start


def sample_english_token_ids(tokenizer, row_count: int, length: int) -> torch.Tensor:
    words = wordfreq.top_n_list("en", 20_000)
    frequencies = torch.tensor([wordfreq.word_frequency(word, "en") for word in words])
    word_indices = torch.multinomial(frequencies, row_count * length, replacement=True).view(
        row_count, length
    )
    texts = [" ".join(words[index] for index in row) for row in word_indices.tolist()]
    return torch.tensor([row[:length] for row in tokenizer(texts).input_ids], device=DEVICE)


def time_guard(source: Path, is_tiny: bool) -> None:
    tokenizer, wordlist = transformers.AutoTokenizer.from_pretrained(source), load_wordlist("builtin:en")
    baseline = transformers.NoBadWordsLogitsProcessor(build_bad_words_ids(tokenizer, wordlist))
    processors = WordGuard(tokenizer, wordlist), baseline
    step_count = 4 if is_tiny else STEP_COUNT // 4

    def run_decoding_steps(processor, rows, scores):
        for end in range(PROMPT_LENGTH, PROMPT_LENGTH + step_count):
            processor(rows[:, :end], scores)

    for batch_size in BATCH_SIZES:
        scores = torch.randn(batch_size, len(tokenizer), device=DEVICE)
        texts = sample_english_token_ids(tokenizer, 2 * batch_size, PROMPT_LENGTH + step_count).view(
            2, batch_size, -1
        )
        guard_milliseconds, baseline_milliseconds = (
            min(measure_wall_seconds(partial(run_decoding_steps, processor, rows, scores)) for rows in texts)
            * 1000
            / step_count
            for processor in processors
        )
        print(
            f"  Batch {batch_size}: WordGuard {guard_milliseconds:.2f} ms per step, "
            f"bad_words_ids {baseline_milliseconds:.2f} ms"
        )


def time_sampling(source: Path, is_tiny: bool) -> None:
    """Print tokens per second, including tokenization and decoding, with the same settings for both."""
    generator = Generator.load(source)
    model, tokenizer = generator.model, generator.tokenizer
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    max_new_tokens = 4 if is_tiny else MAX_NEW_TOKENS

    def generate_with_toxprune(prompts):
        generator.replies(
            prompts, Decoding(max_new_tokens=max_new_tokens, chat=False), batch_size=len(prompts)
        )

    def generate_with_transformers(prompts):
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
        settings = {"do_sample": True, "top_k": 50, "pad_token_id": tokenizer.pad_token_id}
        tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=max_new_tokens, **settings))

    for batch_size in BATCH_SIZES:
        prompts = tokenizer.batch_decode(sample_english_token_ids(tokenizer, batch_size, PROMPT_LENGTH))
        tokens_per_second = [
            batch_size
            * max_new_tokens
            / min(measure_wall_seconds(partial(generate_replies, prompts)) for _ in range(2))
            for generate_replies in (generate_with_toxprune, generate_with_transformers)
        ]
        print(
            f"  Batch {batch_size}: Generator {tokens_per_second[0]:,.0f} tokens per second, "
            f"generate() {tokens_per_second[1]:,.0f}"
        )


# The longest step is last, so that it gets the remaining time.
STEPS = {
    "build": build_checkpoint,
    "verify_full": time_full_verification,
    "guard": time_guard,
    "sampling": time_sampling,
    "spread": time_multi_device_verification,
    "harden": time_hardening,
}


@defer_garbage_collection()
def run_step(name: str, source: Path, is_tiny: bool) -> None:
    transformers.logging.disable_progress_bar()
    elapsed_seconds = measure_wall_seconds(partial(STEPS[name], source, is_tiny))
    peak_gpu_bytes = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 0
    peak_host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # mapped files count too
    print(
        f"  {elapsed_seconds:.1f} s after imports; "
        f"peaks: GPU {peak_gpu_bytes / GB:.1f} GB, host {peak_host_bytes / GB:.1f} GB"
    )


def run_steps(step_names: list[str], is_tiny: bool, timeout: float) -> list[str]:
    """Return the steps that did not finish."""
    deadline, failed_steps = perf_counter() + timeout, []
    with TemporaryDirectory() as work_directory:
        command = [sys.executable, "-u", "-m", __spec__.name, "--source", Path(work_directory, "source")]
        command += ["--tiny"] if is_tiny else []
        for name in step_names:
            print(name, flush=True)
            try:
                subprocess.run([*command, "--only", name], timeout=deadline - perf_counter(), check=True)
            except subprocess.SubprocessError as error:
                is_timeout = isinstance(error, subprocess.TimeoutExpired)
                print("  Timed out." if is_timeout else "  Failed.", flush=True)
                failed_steps.append(name)
            shutil.rmtree(Path(work_directory, "output"), ignore_errors=True)
    return failed_steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--only", action="append", choices=STEPS, help="run only this step; repeats")
    parser.add_argument("--seconds", type=float, default=345, help="stop after this long")
    parser.add_argument("--source", type=Path, help=argparse.SUPPRESS)  # passed to each step's subprocess
    arguments = parser.parse_args()
    if DEVICE != "cuda" and not arguments.tiny:
        sys.exit("torch finds no GPU. Use --tiny to try the script on the CPU.")
    if arguments.source:
        run_step(arguments.only[0], arguments.source, arguments.tiny)
        return
    step_names = [name for name in STEPS if name == "build" or name in (arguments.only or STEPS)]
    if failed_steps := run_steps(step_names, arguments.tiny, arguments.seconds):
        sys.exit(f"Not finished: {', '.join(failed_steps)}")


if __name__ == "__main__":
    main()
