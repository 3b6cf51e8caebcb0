"""Describe a prune for the CLI summary, the model card and `inspect`, without naming any listed word."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from toxprune_surgery.checkpoint.manifest import EntryCounts, Manifest, read_optional_manifest
from toxprune_surgery.hardening.metrics import HardeningMetrics
from toxprune_surgery.masking.llama_cpp_template import LLAMA_CPP_TEMPLATE_NAME
from toxprune_surgery.planning.plan import Plan
from toxprune_surgery.reporting.tables import Table, Verbatim
from toxprune_surgery.tokenizer.llama_cpp import is_probed
from toxprune_surgery.utils.text import format_truncated_list
from toxprune_surgery.verification.options import VerificationLevel

_SENTENCEPIECE_FILES = {"tokenizer.model", "spiece.model"}
# The languages that a plan can measure without the user having named their code.
_LANGUAGE_NAMES = {
    "en": "English", "zh": "Chinese", "ja": "Japanese", "ko": "Korean", "ru": "Russian", "ar": "Arabic",
    "he": "Hebrew", "el": "Greek", "hi": "Hindi",
}  # fmt: skip
_FILE_CHECKS_TEXT = "the files match their hashes, and the weights, configs and tokenizer agree"
_MODEL_CHECKS_TEXT = "it loads in stock transformers, and the unchanged tokens' logits match the source's"
_CHECKS_TEXT_BY_LEVEL = {
    VerificationLevel.NONE: "nothing: verification was turned off",
    VerificationLevel.FILES: _FILE_CHECKS_TEXT,
    VerificationLevel.MODEL: (
        f"{_FILE_CHECKS_TEXT}; {_MODEL_CHECKS_TEXT} (on a part of its depth, if it is large)"
    ),
    VerificationLevel.FULL: f"{_FILE_CHECKS_TEXT}; {_MODEL_CHECKS_TEXT}; the whole model ran",
}
_UNHARDENED_VERDICT = (
    "The model can still say the listed words: it lacks the removed tokens, but it can spell a word from "
    "other pieces."
)
_TOKEN_IDS_VERDICT = "The model lacks the removed tokens, but it can spell their text from other tokens."
_MASKED_VERDICT = "The model can no longer read the listed words, so it cannot copy them from a prompt."
_MASK_LIMIT = "It can still say one that it thinks of itself, or is given in parts."


@dataclass(frozen=True)
class PruneSummary:
    """The counts and settings of a planned or completed prune."""

    policy: str
    source_row_count: int
    removed_count: int
    protected_count: int
    suppressed_count: int
    entry_counts: EntryCounts
    damage: float
    languages: Sequence[str]  # of the damage estimate; empty if it was measured on a corpus
    keep_ids: bool
    is_gguf: bool
    is_convertible: bool  # to GGUF, by llama.cpp's converter
    source_was_pruned: bool
    class_names: Sequence[str]  # such as "script:Han"
    has_token_ids: bool
    hardening: HardeningMetrics | None = None
    verification_level: VerificationLevel | None = None  # None for a plan
    input_replacements: Sequence[str] = ()  # one for each input mask
    has_llama_cpp_template: bool = False
    masks_this_list: bool = True  # False if every input mask is for the list of an earlier prune
    is_format_1: bool = False  # format 1 defined damage differently and ignored capitalized forms
    redacted_keys: Sequence[str] = ()

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> PruneSummary:
        options = manifest.options
        return cls(
            policy=str(options["policy"]),
            source_row_count=manifest.source_rows,
            removed_count=len(manifest.removed_ids),
            protected_count=len(manifest.spared_ids),
            suppressed_count=len(manifest.suppressed_ids),
            entry_counts=manifest.entries,
            damage=manifest.damage,
            languages=[] if options["corpus"] else options["damage_languages"] or ["en", options["language"]],
            keep_ids=options["keep_ids"],
            is_gguf=manifest.gguf is not None,
            is_convertible=manifest.convertible,
            source_was_pruned=manifest.origin is not None,
            class_names=options["scripts"],
            has_token_ids=options["token_ids"],
            hardening=HardeningMetrics.from_json(manifest.hardening) if manifest.hardening else None,
            verification_level=VerificationLevel(manifest.verified),
            input_replacements=[mask.replacement for mask in manifest.input_masks],
            has_llama_cpp_template=LLAMA_CPP_TEMPLATE_NAME in manifest.files,
            masks_this_list=any(
                mask.wordlist_sha256 == manifest.wordlist_sha256 for mask in manifest.input_masks
            ),
            is_format_1=manifest.format == 1,
            redacted_keys=manifest.gguf["redacted_keys"] if manifest.gguf else manifest.redacted_keys,
        )

    @classmethod
    def from_plan(cls, plan: Plan) -> PruneSummary:
        selection, checkpoint = plan.selection, plan.checkpoint
        return cls(
            policy=str(plan.selection_options.policy),
            source_row_count=checkpoint.configs.model.vocab_size,
            removed_count=len(selection.removed),
            protected_count=len(selection.spared),
            suppressed_count=len(selection.suppressed_ids),
            entry_counts={
                "broken": len(selection.broken),
                "spellable": len(selection.spellable),
                "spellable_phrases": len(selection.spellable_phrases),
            },
            damage=selection.damage,
            languages=plan.damage_languages,
            keep_ids=plan.selection_options.keep_ids,
            is_gguf=bool(checkpoint.source.gguf_names),
            is_convertible=is_convertible(plan),
            source_was_pruned=selection.earlier is not None,
            class_names=[entry.stem for entry in plan.wordlist.class_entries],
            has_token_ids=plan.selection_options.token_ids is not None,
        )

    @property
    def verdict(self) -> str:
        if self.input_replacements and self.masks_this_list:
            return f"{_MASKED_VERDICT} {self.hardening.describe_result() if self.hardening else _MASK_LIMIT}"
        if self.has_token_ids and not self.hardening and not any(self.entry_counts.values()):
            return _TOKEN_IDS_VERDICT
        return self.hardening.describe_result() if self.hardening else _UNHARDENED_VERDICT

    def to_rows(self) -> dict[str, str]:
        """Return descriptions by label. For a hardened model, measured rates replace the entry counts."""
        rows = self.hardening.to_rows() if self.hardening else {}
        if self.input_replacements:
            rows |= self._describe_input_masks()
        rows["Removed"] = (
            f"{self.removed_count:,} of {self.source_row_count:,} tokens, by the policy {self.policy}"
        )
        if extras := [*self.class_names, *["token ids from a file"] * self.has_token_ids]:
            rows["List includes"] = format_truncated_list(extras, formatter=str)
        if self.class_names and not self.hardening:
            rows["Listed characters"] = (
                "the model can still write them from single bytes in a runtime that ignores suppress_tokens, "
                "and emoji in any runtime; --harden and the guard act on that"
            )
        rows["Clean text"] = self._describe_damage()
        if not self.hardening and any(self.entry_counts.values()):
            rows["Entries"] = self._describe_entries()
        if self.protected_count:
            rows["Listed tokens that stay"] = self._describe_protected_tokens()
        rows["Token ids"] = self._describe_ids()
        rows["Suits"] = self._describe_runtimes()
        if self.redacted_keys:
            rows["Private metadata"] = Verbatim(f"removed from {format_truncated_list(self.redacted_keys)}")
        if self.verification_level:
            rows["Verified"] = _CHECKS_TEXT_BY_LEVEL[self.verification_level]
        return rows

    def _describe_input_masks(self) -> dict[str, str]:
        scope = "listed words" if self.masks_this_list else "only the words of an earlier prune's list"
        if self.has_llama_cpp_template:
            other_runtimes = (
                f"llama-server's chat API, only with `--chat-template-file {LLAMA_CPP_TEMPLATE_NAME}`; "
                "not Ollama"
            )
        else:
            other_runtimes = "not Ollama, nor llama.cpp with the model's own template"
        location, runtimes = (
            "tokenizer.json",
            f"AutoTokenizer and tokenizers, which vLLM and SGLang use; {other_runtimes}",
        )
        if self.is_gguf:
            location, runtimes = (
                "the chat template",
                "llama.cpp's chat messages; not raw completions, nor Ollama",
            )
        return {
            "Masked input": f"{scope}; anyone can read the masked words in {location}",
            "Replacement": Verbatim(", ".join(dict.fromkeys(self.input_replacements))),
            "Mask applies in": runtimes,
        }

    def _describe_damage(self) -> str:
        if self.is_format_1:
            return f"about {self.damage:.2f}% of its tokens were among those removed"
        language_names = ", ".join(dict.fromkeys(_LANGUAGE_NAMES.get(code, code) for code in self.languages))
        basis = (
            f"estimated for {language_names} and source code"
            if language_names
            else "measured on the given corpus"
        )
        history_note = ", earlier prunes included" if self.source_was_pruned else ""
        return f"takes up to {self.damage:.2f}% more tokens ({basis}{history_note})"

    def _describe_entries(self) -> str:
        word_count, phrase_count = self.entry_counts["spellable"], self.entry_counts["spellable_phrases"]
        spellable = _format_count(word_count, "word") + (
            f" and {_format_count(phrase_count, 'phrase')}" if phrase_count else ""
        )
        broken_count = self.entry_counts["broken"]
        verb = "needs" if broken_count == 1 else "need"
        case_note = " (capitals not counted)" if self.is_format_1 else ""
        return (
            f"of {word_count + phrase_count + broken_count:,}, {broken_count:,} now {verb} an unusual "
            f"spelling{case_note}; the model can still spell {spellable} with the same tokens as before"
        )

    def _describe_protected_tokens(self) -> str:
        if not self.suppressed_count:
            return f"{self.protected_count:,}"
        runtimes = (
            "in llama.cpp from b10182 and Ollama from 0.32.6" if self.is_gguf else "but only in transformers"
        )
        return f"{self.protected_count:,}; suppress_tokens blocks {self.suppressed_count:,}, {runtimes}"

    def _describe_ids(self) -> str:
        if self.keep_ids:
            return "the source's, so its adapters, draft models and stored ids still fit"
        return "moved: use this model's tokenizer, and no adapter, draft model or stored ids of the source's"

    def _describe_runtimes(self) -> str:
        if self.is_gguf and self.input_replacements:
            return "llama.cpp, where it runs the source; for Ollama, prune without --mask-input"
        if self.is_gguf:
            return "llama.cpp, and Ollama through the Modelfile, where they run the source"
        gguf_route = (
            "convert it with llama.cpp's convert_hf_to_gguf.py"
            if self.is_convertible
            else "prune a GGUF file of the source instead"
        )
        servers = "transformers, vLLM and SGLang, where they run the source"
        return f"{servers}; for llama.cpp and Ollama, {gguf_route}"


def build_summary_table(rows: Mapping[str, str]) -> Table:
    return Table("", ["", ""], list(rows.items()))


def is_convertible(plan: Plan) -> bool:
    """Whether llama.cpp's converter accepts the output, if it accepts the original model.

    It reads a SentencePiece file directly, and identifies any other tokenizer by the ids of a probe text.
    """
    source, tokenizer = plan.checkpoint.source, plan.checkpoint.tokenizer
    if source.gguf_names:
        return False
    if not is_probed(tokenizer.vocabulary):
        return not _SENTENCEPIECE_FILES.isdisjoint(source.file_names)
    previous = read_optional_manifest(source)
    if not plan.selection_options.keep_ids or (previous and not previous.convertible):
        return False
    repair, removed_ids = tokenizer.repair_merges(plan.removed_ids, keep_ids=True), set(plan.removed_ids)
    words = [[tokenizer.vocabulary.tokens[token_id] for token_id in word] for word in tokenizer.probe_words]
    return removed_ids.isdisjoint(chain(*tokenizer.probe_words)) and all(
        repair.retokenize_word(word) == tokenizer.merges.apply_merges(word, {}) for word in words
    )


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
