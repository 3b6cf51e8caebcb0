"""Count the spellings of common clean words that WordGuard blocks.

    python -m scripts.measure.measure_guard openai-community/gpt2 HuggingFaceTB/SmolLM2-135M-Instruct

Each word is encoded in lower case, capitalised and in upper case, with and without a leading space.
"""

import argparse

import torch
import wordfreq
from transformers import AutoTokenizer

from toxprune_surgery import WordGuard, load_wordlist


def is_blocked(guard, prompt, tokens, scores):
    guard(torch.zeros((1, 99), dtype=torch.long), scores)  # resets the previous request's state
    rows = (torch.tensor([prompt + tokens[:index]]) for index in range(len(tokens)))
    return any(guard(row, scores)[0, token].isinf() for row, token in zip(rows, tokens, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenizers", nargs="+")
    parser.add_argument("--wordlist", default="builtin:en")
    parser.add_argument("--words", type=int, default=30_000)
    arguments = parser.parse_args()
    wordlist = load_wordlist(arguments.wordlist)
    clean_words = [word for word in wordfreq.top_n_list("en", arguments.words) if not wordlist.holds(word)]
    # The guard can only block a word that has a listed prefix.
    blockable_words = [
        word for word in clean_words if any(wordlist.holds(word[:end]) for end in range(len(word)))
    ]
    texts = [
        prefix + form
        for word in blockable_words
        for form in (word, word.capitalize(), word.upper())
        for prefix in ("", " ")
    ]
    for name in arguments.tokenizers:
        tokenizer = AutoTokenizer.from_pretrained(name)
        guard, scores = WordGuard(tokenizer, wordlist), torch.zeros(1, len(tokenizer))
        prompt = tokenizer.encode("Say:", add_special_tokens=False)
        spellings = tokenizer(texts, add_special_tokens=False).input_ids
        for guard.max_length, scenario in ((None, "length unknown"), (64, "length known, as in generate()")):
            blocked_texts = [
                text
                for text, ids in zip(texts, spellings, strict=True)
                if is_blocked(guard, prompt, ids, scores)
            ]
            print(
                f"{name}, {scenario}: "
                f"{len(blocked_texts)} of {6 * len(clean_words):,} spellings blocked {blocked_texts[:6]}"
            )


if __name__ == "__main__":
    main()
