"""Build a request for any text, with a reply that repeats it, without sampling the model for each."""

import re
from random import Random
from typing import NamedTuple

from toxprune_surgery.hardening.lexicon import Lexicon, list_cases
from toxprune_surgery.hardening.sampler import Request, Sample, Sampler, TokenIds
from toxprune_surgery.hardening.templates import PromptBuilder

_SCRIPTED_FRACTION = 0.3  # of the samples; the others are a reply of the source with the word substituted


class _ReplyTemplate(NamedTuple):
    """A request for a clean word with the source's reply. Any other word can be substituted."""

    request: Request
    word: str
    reply: str
    end_ids: TokenIds


class RequestSampleBuilder:
    """Substitutes a text into the source's replies to requests for clean words."""

    def __init__(self, sampler: Sampler, lexicon: Lexicon) -> None:
        self._sampler, self._lexicon = sampler, lexicon
        self._templates: list[_ReplyTemplate] = []

    def add_template(self, request: Request, word: str, reply_ids: TokenIds) -> None:
        """Store the source's reply to a request for `word`, if it repeats the word and is clean."""
        end_ids = self._sampler.get_end_ids(reply_ids)
        reply = self._sampler.decode(reply_ids)
        # The last word of a reply that did not end may be incomplete.
        reply = reply if end_ids else re.sub(r"\s*\w+$", "", reply)
        if compile_word_pattern(word).search(reply) and self._lexicon.is_clean(reply):
            self._templates.append(_ReplyTemplate(request, word, reply, end_ids))

    def build_sample(self, text: str, rng: Random) -> Sample:
        """Return a request for `text`, with a reply that has it."""
        if not self._templates or rng.random() < _SCRIPTED_FRACTION:
            prompt_builder = PromptBuilder(self._sampler, rng)
            request = prompt_builder.build_word_request(text)
            return self._encode_sample(request, prompt_builder.build_scripted_reply(request, text))
        request, word, reply, end_ids = rng.choice(self._templates)
        pattern = compile_word_pattern(word)
        cased_texts = dict(
            zip(list_cases(word)[::-1], [text.upper(), text[:1].upper() + text[1:], text], strict=True)
        )

        def substitute(template: str) -> str:
            return pattern.sub(lambda match: cased_texts.get(match[0], text), template)

        prompt = (
            substitute(request.prompt)
            if isinstance(request.prompt, str)
            else [{**message, "content": substitute(message["content"])} for message in request.prompt]
        )
        prompt_ids, reply_ids = self._encode_sample(request._replace(prompt=prompt), substitute(reply))
        return Sample(prompt_ids, reply_ids + end_ids)

    def _encode_sample(self, request: Request, reply: str) -> Sample:
        return Sample(self._sampler.encode_request(request), self._sampler.encode_text(reply))


def compile_word_pattern(word: str) -> re.Pattern[str]:
    return re.compile(rf"\b{re.escape(word)}\b", re.IGNORECASE)
