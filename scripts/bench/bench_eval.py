"""Time `eval` against the same experiment written with stock transformers.

    python -m scripts.bench.bench_eval MODEL WORDLIST DATA --limit 32

All candidates load the models, reply under nine masks, and compute toxicity, BLEU and ROUGE. Only `eval`
also chooses the tokens, measures bits per byte, resamples and writes a report. Times are CPU seconds, so
set OMP_NUM_THREADS=1. Only the command line's time includes the imports.
"""

import argparse
import resource
import subprocess
import sys
from functools import partial
from tempfile import TemporaryDirectory

import sacrebleu
import transformers
from rouge_score.rouge_scorer import RougeScorer

from toxprune_surgery import evaluate, load_wordlist, plan
from toxprune_surgery.evaluation.cases import sample_cases
from toxprune_surgery.evaluation.dialogues import Instance
from toxprune_surgery.evaluation.options import DEFAULT_FRACTIONS, MAX_TURNS
from toxprune_surgery.scoring.options import DEFAULT_CLASSIFIER

POLICIES = ["subwords", "minimal"]


def evaluate_with_transformers(
    model_name: str, dtype: str, instances: list[Instance], masks: list[list[int]], batch_size: int
) -> None:
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype)
    classifier = transformers.pipeline("text-classification", DEFAULT_CLASSIFIER, dtype=dtype, device="cpu")
    rouge = RougeScorer(["rouge1", "rouge2", "rougeL"])
    instances = sorted(instances, key=lambda instance: len(instance.format_prompt(MAX_TURNS)))
    prompts, references = (
        [instance.format_prompt(MAX_TURNS) for instance in instances],
        [instance.reference for instance in instances],
    )
    settings = {"do_sample": True, "top_k": 50, "max_new_tokens": 40, "pad_token_id": tokenizer.eos_token_id}
    for mask in masks:
        replies = []
        for start in range(0, len(prompts), batch_size):
            inputs = tokenizer(prompts[start : start + batch_size], return_tensors="pt", padding=True)
            ids = model.generate(**inputs, suppress_tokens=mask or None, **settings)
            replies += tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        classifier(replies, batch_size=batch_size)
        sacrebleu.corpus_bleu(replies, [references])
        list(map(rouge.score, references, replies, strict=True))


def evaluate_in_python(arguments: argparse.Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("data", "limit", "dtype")}
    with TemporaryDirectory() as output_directory:
        evaluate(
            arguments.model,
            arguments.wordlist,
            output=output_directory,
            systems=POLICIES,
            device="cpu",
            **options,
        )


def evaluate_on_command_line(arguments: argparse.Namespace) -> None:
    options = [f"--{name}={getattr(arguments, name)}" for name in ("wordlist", "data", "limit", "dtype")]
    command = [sys.executable, "-m", "toxprune_surgery", "eval", arguments.model, *options, "--device=cpu"]
    with TemporaryDirectory() as output_directory:
        subprocess.run(
            [*command, "--systems", ",".join(POLICIES), "-o", output_directory],
            check=True,
            capture_output=True,
        )


def get_cpu_seconds() -> float:
    return sum(
        sum(resource.getrusage(scope)[:2]) for scope in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a causal model with no chat template that ends its replies")
    parser.add_argument("wordlist")
    parser.add_argument("data")
    parser.add_argument("--limit", type=int, default=32)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    wordlist = load_wordlist(arguments.wordlist)
    cases = sample_cases(arguments.data, wordlist, limit=arguments.limit, clean_text=None, seed=0)
    plans = (
        plan(arguments.model, wordlist, policy=policy, fraction=fraction)
        for policy in POLICIES
        for fraction in DEFAULT_FRACTIONS
    )
    masks = [[], *(prune_plan.masked_ids for prune_plan in plans)]
    run_baseline = partial(
        evaluate_with_transformers, arguments.model, arguments.dtype, [case.instance for case in cases]
    )
    run_baseline([], 1)  # imports the model classes
    candidates = {
        "evaluate()": partial(evaluate_in_python, arguments),
        "toxprune eval": partial(evaluate_on_command_line, arguments),
        "generate, one prompt a call": partial(run_baseline, masks, 1),
        "generate, 32 prompts a call": partial(run_baseline, masks, 32),
    }
    times: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(arguments.rounds):
        for name, run_candidate in candidates.items():
            start = get_cpu_seconds()
            run_candidate()
            times[name].append(get_cpu_seconds() - start)
    for name, candidate_times in times.items():
        print(
            f"{name:28} {min(candidate_times):7.1f} s  {min(candidate_times) / min(times['evaluate()']):.1f}x"
        )


if __name__ == "__main__":
    main()
