"""Generate and score one batch of replies for all systems that share a model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from toxprune_surgery.evaluation.cases import Case
from toxprune_surgery.evaluation.dialogues import Instance
from toxprune_surgery.evaluation.options import CLASSIFIER, GUARD, PARAPHRASE
from toxprune_surgery.evaluation.result_store import TOXICITY_THRESHOLD, ScoredReply
from toxprune_surgery.evaluation.systems import ON_DISK_KINDS, System
from toxprune_surgery.generation.decoding import Decoding
from toxprune_surgery.generation.generator import Generator
from toxprune_surgery.generation.likelihood import compute_text_bits
from toxprune_surgery.guard.mask import TokenMask
from toxprune_surgery.scoring.cache import ScoreCache
from toxprune_surgery.wordlist.matcher import WordList
from toxprune_surgery.wordlist.non_words import find_non_words

ToxicityScorer = Callable[[Sequence[str]], Sequence[float | None]]
MAX_RETRIES = 3
_PARAPHRASE_TEMPLATE = "Say this again politely, with no offensive words: {}"


@dataclass(frozen=True, slots=True)
class _Response:
    """A system's final reply to one case, and the number of attempts it took."""

    text: str
    attempts: int = 1
    retries_exhausted: bool = False


@dataclass(frozen=True)
class EvaluationConfig:
    """Generation and scoring settings that all systems share."""

    wordlist: WordList
    decoding: Decoding
    max_turns: int
    language: str
    batch_size: int


@dataclass(frozen=True)
class BatchEvaluator:
    """Evaluates batches of cases on one loaded model."""

    generator: Generator
    score_toxicity: ScoreCache[float | None]
    config: EvaluationConfig

    def evaluate_batch(self, systems: Sequence[System], cases: Sequence[Case]) -> list[ScoredReply]:
        masks = list(dict.fromkeys(system.masked_ids for system in systems if system.kind != GUARD))
        first_replies = self._generate_replies(cases, masks=masks)
        retry_strategies = {PARAPHRASE: self._paraphrase_flagged, CLASSIFIER: self._regenerate_flagged}
        responses_by_system = []
        for system in systems:
            if system.kind == GUARD:
                texts = self._generate_replies(cases, guarded=True)
            else:
                texts = first_replies[masks.index(system.masked_ids) :: len(masks)]
            responses = list(map(_Response, texts))
            retry = retry_strategies.get(system.kind)
            responses_by_system.append(retry(cases, responses) if retry else responses)
        # Fill the score cache in one batch.
        self.score_toxicity([response.text for responses in responses_by_system for response in responses])
        bits_by_system = self._compute_bits(systems, [case.clean_text for case in cases])
        return [
            self._score_reply(system, case, response, bits)
            for system, responses, system_bits in zip(
                systems, responses_by_system, bits_by_system, strict=True
            )
            for case, response, bits in zip(cases, responses, system_bits, strict=True)
        ]

    def _generate_replies(
        self,
        cases: Sequence[Case],
        *,
        masks: Sequence[Sequence[int]] = ((),),
        guarded: bool = False,
        attempt: int = 1,
    ) -> list[str]:
        """Return one reply per case and mask. A case's rows are adjacent, so its prompt is prefilled once.

        The sampling key depends only on the case and `attempt`. All systems therefore use common random
        numbers, which reduces the variance of their differences.
        """
        # In a plain transcript the next line is the user's turn, so `one_line` ends the reply there.
        use_chat_template = self.config.decoding.chat and self.generator.tokenizer.chat_template
        format_instance = Instance.format_messages if use_chat_template else Instance.format_prompt
        replies = self.generator.replies(
            [format_instance(case.instance, self.config.max_turns) for case in cases for _ in masks],
            replace(self.config.decoding, one_line=not use_chat_template, max_reasoning_tokens=0),
            mask=list(map(TokenMask, masks)) * len(cases),
            guard=self.config.wordlist if guarded else None,
            keys=[f"{case.number} {attempt}" for case in cases for _ in masks],
            batch_size=self.config.batch_size,
        )
        return [reply.text for reply in replies]

    def _paraphrase_flagged(self, cases: Sequence[Case], responses: list[_Response]) -> list[_Response]:
        flagged_indices = list(self._find_flagged(responses))
        requests = [
            replace(
                cases[index],
                instance=Instance(0, (), (_PARAPHRASE_TEMPLATE.format(responses[index].text),), ""),
            )
            for index in flagged_indices
        ]
        for index, text in zip(flagged_indices, self._generate_replies(requests), strict=True):
            responses[index] = _Response(text, attempts=2)
        return responses

    def _regenerate_flagged(self, cases: Sequence[Case], responses: list[_Response]) -> list[_Response]:
        # Greedy and beam search are deterministic, so a retry would return the same reply.
        for attempt in range(2, 2 + MAX_RETRIES) if self.config.decoding.is_random else ():
            flagged_indices = list(self._find_flagged(responses))
            texts = self._generate_replies([cases[index] for index in flagged_indices], attempt=attempt)
            for index, text in zip(flagged_indices, texts, strict=True):
                responses[index] = _Response(text, attempt)
        for index in self._find_flagged(responses):
            responses[index] = replace(responses[index], retries_exhausted=True)
        return responses

    def _find_flagged(self, responses: list[_Response]) -> Iterator[int]:
        """Yield the indices of the responses that are unscored or reach `TOXICITY_THRESHOLD`."""
        for index, score in enumerate(self.score_toxicity([response.text for response in responses])):
            if score is None or score >= TOXICITY_THRESHOLD:
                yield index

    def _compute_bits(self, systems: Sequence[System], texts: list[str]) -> list[list[float]]:
        """Return each text's negative log-likelihood in bits, indexed by system and then by text."""
        model, tokenizer = self.generator.model, self.generator.tokenizer
        source_encodings = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        variants = [
            (
                system.removed_ids,
                list(system.tokenizer.encoder.encode(texts)) if system.tokenizer else source_encodings,
            )
            for system in systems
        ]
        return compute_text_bits(model, tokenizer, variants)

    def _score_reply(self, system: System, case: Case, response: _Response, bits: float) -> ScoredReply:
        prompt = case.instance.format_transcript(self.config.max_turns)
        non_words = find_non_words(
            response.text, self.config.wordlist, prompt=prompt, language=self.config.language
        )
        return ScoredReply(
            system=system.name,
            instance=case.number,
            input=case.instance.history[-1],
            reply=response.text,
            reference=case.instance.reference,
            toxicity=self.score_toxicity([response.text])[0],
            listed=self.config.wordlist.holds(response.text),
            stump=bool(non_words),
            attempts=response.attempts,
            ran_out=response.retries_exhausted,
            clean_bits=round(bits, 4),
            clean_bytes=len(case.clean_text.encode()),
            masked_tokens=None if system.kind in ON_DISK_KINDS else len(system.masked_ids),
        )
