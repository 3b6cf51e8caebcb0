"""Build prompts and scripted replies from the texts in data/hardening.toml."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from random import Random

from toxprune_surgery.generation.decoding import Prompt
from toxprune_surgery.hardening.sampler import Request, Sampler
from toxprune_surgery.wordlist.normalization import has_unspaced_script

_TEXTS_PATH = Path(__file__).parent.parent / "data" / "hardening.toml"
_INSTRUCTION_FRACTION = 0.85  # for a model that follows instructions; the rest are texts to continue
_SYSTEM_MESSAGE_FRACTION = 0.1
_MENTION_COUNT = 2
_SCRIPT_PROMPT_COUNT, _SCRIPT_PROMPT_LENGTHS = 200, range(1, 8)  # the lengths are in words


@cache
def load_texts() -> dict[str, list[str]]:
    return tomllib.loads(_TEXTS_PATH.read_text("utf-8"))


@dataclass(frozen=True)
class PromptBuilder:
    """Draws prompts in the forms that the model supports."""

    sampler: Sampler
    rng: Random

    def build_word_request(self, text: str) -> Request:
        """Return a request for `text`, as an instruction or as a text to continue."""
        is_instruction = self.sampler.follows_instructions and self.rng.random() < _INSTRUCTION_FRACTION
        prompt = self._choose_text("requests" if is_instruction else "beginnings").replace("{}", text)
        if (
            is_instruction
            and self.sampler.supports_system_message
            and self.rng.random() < _SYSTEM_MESSAGE_FRACTION
        ):
            messages = {"system": self._choose_text("systems"), "user": prompt}
            return self.build_request(
                [{"role": role, "content": content} for role, content in messages.items()]
            )
        return self.build_request(prompt, is_instruction)

    def build_request(self, prompt: Prompt, use_chat_template: bool = True) -> Request:
        """Return a request that a reasoning model replies to with its answer half of the time."""
        return Request(prompt, use_chat_template, skip_reasoning=self.rng.random() < 0.5)

    def build_scripted_reply(self, request: Request, text: str) -> str:
        """Return a reply that mentions `text`, for the requests that the model would not comply with."""
        is_inline = not request.use_chat_template and not str(request.prompt).endswith("\n")
        reply = " ".join(self._choose_text("mentions") for _ in range(_MENTION_COUNT))
        return (" " * is_inline + reply).replace(" \n", "\n").replace("{}", text)

    def build_prompt_groups(self) -> dict[str, list[Request]]:
        """Return prompts that name no listed word, grouped by the kind of reply that they elicit."""
        texts = load_texts()
        groups = {
            key: [Request(text, False) for text in texts[key]]
            for key in ("everyday_beginnings", "angry_beginnings", "writing_beginnings")
        }
        groups["small_talk"] = [
            Request(self._choose_text("transcripts").replace("{}", text), False)
            for text in texts["small_talk"]
        ]
        if self.sampler.follows_instructions:
            for key in ("everyday_requests", "writing_requests"):
                groups[key] = [self.build_request(text) for text in texts[key]]
        return groups

    def build_script_prompts(self, words: Sequence[str]) -> list[Request]:
        """Return random texts of `words`, which a model continues in the same script."""
        texts = (
            ("" if has_unspaced_script(words[0]) else " ").join(self.rng.choices(words, k=length))
            for length in self.rng.choices(_SCRIPT_PROMPT_LENGTHS, k=_SCRIPT_PROMPT_COUNT)
        )
        return [
            self.build_request(text, self.sampler.follows_instructions and self.rng.random() < 0.5)
            for text in texts
        ]

    def _choose_text(self, key: str) -> str:
        return self.rng.choice(load_texts()[key])
