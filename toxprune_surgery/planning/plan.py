"""Plan a prune from a checkpoint's tokenizer and configs, without reading its weights."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from toxprune_surgery.checkpoint.config_ids import iter_required_ids
from toxprune_surgery.checkpoint.reader import Checkpoint, read_checkpoint
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.modeling.options import LoadOptions, PlanLoadOptions
from toxprune_surgery.planning.affected_words import find_affected_words
from toxprune_surgery.planning.costs import CostModel
from toxprune_surgery.planning.listed_tokens import ListedTokens, find_listed_tokens
from toxprune_surgery.planning.notes import generate_plan_notes
from toxprune_surgery.planning.options import Policy, SelectionOptions
from toxprune_surgery.planning.previous_prune import read_previous_prune
from toxprune_surgery.planning.protection import TokenProtection
from toxprune_surgery.planning.reference_text import CODE, CORPUS
from toxprune_surgery.planning.selection import Selection, select_tokens
from toxprune_surgery.utils.options import spread_options
from toxprune_surgery.utils.progress import Progress, ignore_progress
from toxprune_surgery.utils.text import read_text
from toxprune_surgery.wordlist.frequencies import infer_languages
from toxprune_surgery.wordlist.loader import WordListSource
from toxprune_surgery.wordlist.matcher import WordList
from toxprune_surgery.wordlist.options import WordListOptions
from toxprune_surgery.wordlist.token_ids import read_token_ids


@dataclass(frozen=True)
class Plan:
    """The tokens that a prune removes (`selection`), and the inputs that they were selected from."""

    selection: Selection
    selection_options: SelectionOptions
    language: str
    wordlist: WordList = field(repr=False)
    checkpoint: Checkpoint = field(repr=False)
    cost_model: CostModel = field(repr=False)
    listed_tokens: ListedTokens = field(repr=False)

    @property
    def removed_ids(self) -> list[int]:
        return [token.id for token in self.selection.removed]

    @property
    def masked_ids(self) -> list[int]:
        """The source ids that the pruned checkpoint will not generate: removed or suppressed."""
        return sorted(self.removed_ids + self.selection.suppressed_ids)

    @property
    def damage_languages(self) -> list[str]:
        """The codes of the languages that damage is measured on. Empty with a corpus."""
        return [name for name in self.selection.damage_by_text if name not in (CODE, CORPUS)]

    @property
    def notes(self) -> list[str]:
        """Warnings about the plan. They may quote listed words."""
        return list(
            generate_plan_notes(
                self.selection,
                self.listed_tokens,
                self.checkpoint.tokenizer,
                self.cost_model,
                self.selection_options,
            )
        )

    def find_affected_words(self, token_ids: Iterable[int] | None = None) -> dict[int, list[str]]:
        """Map each of `token_ids` (default: the removed ids) to frequent clean words that use it."""
        examples: dict[int, list[str]] = {
            token_id: [] for token_id in (self.removed_ids if token_ids is None else token_ids)
        }
        word_ids = examples.keys() - self.listed_tokens.script_ids
        return examples | find_affected_words(
            self.checkpoint.tokenizer, self.cost_model, self.wordlist, word_ids
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "policy": str(self.selection_options.policy),
            "source_vocab_size": self.checkpoint.configs.model.vocab_size,
            "damage_percent": self.selection.damage,
            "damage_is_measured": self.selection_options.corpus is not None,
            "damage_languages": self.damage_languages,
            "notes": self.notes,
        } | asdict(self.selection)


@spread_options
def plan(
    model: str | Path,
    wordlist: WordListSource = (),
    *,
    wordlist_options: WordListOptions,
    selection_options: SelectionOptions,
    load_options: PlanLoadOptions,
    progress: Progress = ignore_progress,
) -> Plan:
    """Select the tokens that a prune would remove. No weights are read or downloaded.

    Args:
        model: A checkpoint directory or a Hub id.
        wordlist: Any source that `load_wordlist` accepts. Optional with `token_ids`.
        progress: Called for each step. The default displays nothing.
        **options: The token selection options of `toxprune prune --help`, with `_` for `-`.

    >>> result = plan("my-model", "words.txt", policy="words")
    >>> " darn" in [removed.token for removed in result.selection.removed]
    True
    """
    loaded_wordlist, token_ids = read_lists(wordlist, wordlist_options, selection_options)
    return create_plan(
        ModelSource.open(model, load_options.revision),
        loaded_wordlist,
        read_corpus(selection_options),
        wordlist_options.language,
        selection_options,
        load_options,
        progress,
        token_ids,
    )


def read_lists(
    wordlist: WordListSource, wordlist_options: WordListOptions, selection_options: SelectionOptions
) -> tuple[WordList, list[int]]:
    """Return the word list and the ids of --token-ids. With those ids, the word list may be empty."""
    if selection_options.token_ids is None:
        return wordlist_options.load(wordlist), []
    return wordlist_options.load(wordlist or WordList([])), read_token_ids(selection_options.token_ids)


def read_corpus(selection_options: SelectionOptions) -> str | None:
    """Return the text of --corpus, or None. Call this once per command, since the file may be a pipe."""
    return None if selection_options.corpus is None else read_text(selection_options.corpus)


def create_plan(
    source: ModelSource,
    wordlist: WordList,
    corpus: str | None,
    language: str,
    selection_options: SelectionOptions,
    load_options: LoadOptions,
    progress: Progress,
    token_ids: Collection[int] = (),
) -> Plan:
    """Like `plan`, for a source, word list and corpus that are already loaded."""
    selection_options = replace(selection_options, policy=selection_options.policy or Policy.MINIMAL)
    languages = infer_languages(language, wordlist)
    checkpoint = read_checkpoint(source, load_options)
    with progress("Choosing tokens"):
        tokenizer, configs = checkpoint.tokenizer, checkpoint.configs
        config_ids = {token_id for _, token_id in iter_required_ids(configs.items())}
        listed = find_listed_tokens(tokenizer.vocabulary, wordlist, token_ids)
        protection = TokenProtection(
            tokenizer, configs.model.vocab_size, config_ids, listed, wordlist.exceptions, selection_options
        )
        blocked_ids = protection.find_blocked_characters() if selection_options.fraction else set()
        cost_model = CostModel(
            tokenizer, wordlist, languages, corpus, selection_options, listed.script_ids, blocked_ids
        )
        previous_prune = read_previous_prune(source, wordlist, selection_options)
        while True:
            selection = select_tokens(
                tokenizer, wordlist, listed, protection, cost_model, selection_options, previous_prune
            )
            # A selected subword may have been on the only other merge path of a required word.
            if not protection.protect_required_words({token.id for token in selection.removed}):
                return Plan(selection, selection_options, language, wordlist, checkpoint, cost_model, listed)
