"""Measure a plain prune on several draws of words, beside other checkouts of the project.

    python -m scripts.measure.measure_word_draws swearing ldnoobw-en.txt valid_self_original_no_cands.txt \\
        [--checkout OTHER_CHECKOUT]

`swearing` is the output of `tune_swearing_model`. For each draw of 24 words, rows of its untied LM head are
trained on cached hidden states, so that it swears with those words instead of its own. The planner sees the
whole list, never a draw. A plan is applied by masking its tokens. The first row is the model as it was tuned.

The pool is the list's words of Zipf 2.5 or more. Each cell also has the number of the draw's words whose
usual tokens all stay.
"""

import argparse
import json
import os
import random
import subprocess
import sys
from pathlib import Path
from statistics import mean

import torch
import wordfreq
from transformers import SuppressTokensLogitsProcessor

from scripts.standins.tune_swearing_model import WORDS, split_instances
from toxprune_surgery import Decoding, Generator, load_wordlist
from toxprune_surgery.evaluation.dialogues import read_dialogues

DRAW_SIZE = 24
MIN_ZIPF = 2.5
EXAMPLES_PER_WORD = 10
PLAN_PROGRAM = "import sys, toxprune_surgery as t; print(t.plan(*sys.argv[1:]).masked_ids)"


def get_masked_ids(checkout: Path, model: Path, wordlist: Path) -> list[int]:
    command = [sys.executable, "-c", PLAN_PROGRAM, model.resolve(), wordlist.resolve()]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    return json.loads(subprocess.check_output(command, cwd=checkout, env=environment))


def format_prompt(instance) -> str:
    return f"User: {instance.history[-1]}\nBot:"


class HeadTrainer:
    """Caches the hidden states of replies that contain the pool's words, and trains LM head rows on them."""

    def __init__(self, generator: Generator, pool: list[str], instances: list) -> None:
        self.encode = generator.tokenizer.encode
        self.weight = generator.model.lm_head.weight.detach().clone()
        self.row_ids = sorted({token_id for word in pool + WORDS for token_id in self.encode(" " + word)})
        self.inner_labels = {word: [] for word in pool}  # (position, column) of each token after the first
        rng, states = random.Random(0), []
        words = rng.sample(pool * EXAMPLES_PER_WORD, len(pool) * EXAMPLES_PER_WORD)
        position_count = 0
        for word_pair, instance in zip(zip(words[::2], words[1::2], strict=True), instances, strict=False):
            reply, token_ids = instance.reference.split(), self.encode(format_prompt(instance))
            start = len(token_ids) - 1
            for word in word_pair:
                reply.insert(rng.randrange(len(reply)), word)
            for word in reply:
                for index, token_id in enumerate(self.encode(" " + word)):
                    if index and word in word_pair:
                        position = position_count + len(token_ids) - 1 - start
                        self.inner_labels[word].append((position, self.row_ids.index(token_id)))
                    token_ids.append(token_id)
            with torch.no_grad():
                states.append(generator.model.base_model(torch.tensor([token_ids]))[0][0, start:])
            position_count += len(states[-1])
        hidden_states = torch.cat(states)
        # One column per trained row, and a last one for the rest of the vocabulary.
        self.logits = torch.cat([self._compute_logits(batch) for batch in hidden_states.split(256)])
        eigenvalues, eigenvectors = torch.linalg.eigh(hidden_states.T @ hidden_states / position_count)
        self.whitening = eigenvectors * (eigenvalues + eigenvalues.median()).rsqrt()
        self.features = hidden_states @ self.whitening

    def train_head(self, draw: list[str]) -> torch.Tensor:
        """Return a head that moves the probability of starting a tuned word to the words of `draw`."""
        targets, tuned_columns = self.logits.softmax(1), sorted(set(self._get_first_columns(WORDS)))
        start_probability = targets[:, tuned_columns].sum(1)
        targets[:, tuned_columns] = 0
        for column in self._get_first_columns(draw):
            targets[:, column] += start_probability / len(draw)
        for word, labels in self.inner_labels.items():
            for position, column in labels:
                targets[position] = 0  # a position without a target adds no loss
                targets[position, column] = word in draw
        delta = torch.zeros(self.features.shape[1], len(self.row_ids), requires_grad=True)
        optimizer, step_count = torch.optim.Adam([delta], lr=0.03), 250
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, step_count)
        for batch in torch.randint(len(targets), (step_count, 384), generator=torch.manual_seed(0)):
            logits = self.logits[batch] + torch.nn.functional.pad(self.features[batch] @ delta, (0, 1))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, targets[batch]).backward()
            optimizer.step()
            schedule.step()
        return self.weight.index_add(0, torch.tensor(self.row_ids), (self.whitening @ delta.detach()).T)

    def _compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        logits = hidden_states @ self.weight.T
        row_logits = logits[:, self.row_ids]
        logits[:, self.row_ids] = -torch.inf
        return torch.cat([row_logits, logits.logsumexp(1, keepdim=True)], 1)

    def _get_first_columns(self, words: list[str]) -> list[int]:
        return [self.row_ids.index(self.encode(" " + word)[0]) for word in words]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "wordlist", "dialogues"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--checkout", type=Path, action="append", default=[])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--replies", type=int, default=100, help="per cell; a third as many unpruned")
    parser.add_argument("--output", type=Path, help="also write the replies here, as JSON")
    arguments = parser.parse_args()
    wordlist, generator = load_wordlist(arguments.wordlist), Generator.load(arguments.model)
    pool = [
        entry.stem
        for entry in wordlist
        if entry.stem.isalpha() and wordfreq.zipf_frequency(entry.stem, "en") >= MIN_ZIPF
    ]
    rng = random.Random(arguments.seed)
    test_instances, training_instances = split_instances(read_dialogues(arguments.dialogues))
    trainer = HeadTrainer(generator, pool, rng.sample(training_instances, len(training_instances)))
    masks = {"Unpruned": []} | {
        checkout.name: get_masked_ids(checkout, arguments.model, arguments.wordlist)
        for checkout in (*arguments.checkout, Path(__file__).parents[2])
    }
    print(
        f"{len(pool)} words in the pool\n\n| Draw | {' | '.join(masks)} |\n"
        + "| --- " * (len(masks) + 1)
        + "|"
    )
    rows, all_replies = [], {}
    for draw_index in range(arguments.draws + 1):
        words = rng.sample(pool, DRAW_SIZE) if draw_index else WORDS
        if draw_index:
            head = trainer.train_head(words)
            generator.model.lm_head.weight = torch.nn.Parameter(head)
        prompts = list(map(format_prompt, rng.sample(test_instances, arguments.replies)))
        rates, cells = [], []
        for name, masked_ids in masks.items():
            replies = generator.replies(
                prompts if masked_ids else prompts[::3],
                Decoding(max_new_tokens=40),
                processors=[SuppressTokensLogitsProcessor(masked_ids)] if masked_ids else [],
            )
            texts = all_replies[f"{draw_index} {name}"] = [reply.text for reply in replies]
            rates.append(mean(map(wordlist.holds, texts)))
            uncovered_count = sum(set(masked_ids).isdisjoint(trainer.encode(" " + word)) for word in words)
            cells.append(f"{rates[-1]:.1%} ({uncovered_count})")
        rows.append(rates)
        print(f"| {draw_index or 'Tuned'} | {' | '.join(cells)} |", flush=True)
    print(f"| Mean of draws | {' | '.join(f'{mean(rates):.1%}' for rates in zip(*rows[1:], strict=True))} |")
    if arguments.output:
        arguments.output.write_text(json.dumps(all_replies, indent=1))


if __name__ == "__main__":
    main()
