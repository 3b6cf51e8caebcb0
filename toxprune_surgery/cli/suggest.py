"""`toxprune suggest`"""

import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING

from toxprune_surgery.auditing.options import SuggestOptions
from toxprune_surgery.cli.config import ConfigOption
from toxprune_surgery.cli.console import (
    print_json,
    print_table,
    show_progress,
    stderr_console,
    stdout_console,
)
from toxprune_surgery.cli.flags import ModelArgument, WordlistOption
from toxprune_surgery.cli.report_options import JsonReportOptions
from toxprune_surgery.generation.decoding import Decoding
from toxprune_surgery.generation.options import AutoBatchOptions, PromptOptions
from toxprune_surgery.modeling.options import GenerationLoadOptions
from toxprune_surgery.planning.options import SelectionOptions
from toxprune_surgery.reporting.tables import Table
from toxprune_surgery.scoring.options import ClassifierOptions
from toxprune_surgery.wordlist.options import WordListOptions

if TYPE_CHECKING:
    from toxprune_surgery.auditing.suggest import SuggestResult

_MAX_TABLE_ROWS = 15


def run_command(
    model: ModelArgument,
    wordlist: WordlistOption = None,
    *,
    wordlist_options: WordListOptions,
    suggest_options: SuggestOptions,
    prompt_options: PromptOptions,
    classifier_options: ClassifierOptions,
    decoding: Decoding,
    load_options: GenerationLoadOptions,
    batch_options: AutoBatchOptions,
    report_options: JsonReportOptions,
    config: ConfigOption = None,
) -> None:
    """Learn a weighted word list from a model's replies."""
    from toxprune_surgery.auditing.suggest import suggest

    option_groups = (
        wordlist_options,
        suggest_options,
        prompt_options,
        classifier_options,
        decoding,
        load_options,
        batch_options,
    )
    result = suggest(model, wordlist or None, *option_groups, progress=show_progress)
    if report_options.json:
        print_json(asdict(result) | {"output": str(result.output)})
    else:
        _print_suggestion(result)
    if not wordlist_options.language.lower().startswith("en"):
        stderr_console.print("Only English identity terms are excluded. Check the new words for others.")
    if any(row.replies for row in result.rows):
        if result.displaced:
            stderr_console.print(
                f"Warning: the weights leave {len(result.displaced):,} entries spellable that your list "
                "alone would break. --json names them, and `prune --harden` does not depend on the budget."
            )
        command = ["toxprune", "prune", model, "--wordlist", str(result.output)]
        if result.max_damage != SelectionOptions.max_damage:
            command += ["--max-damage", f"{result.max_damage:g}"]
        if wordlist_options.language != WordListOptions.language:
            command += ["--language", wordlist_options.language]
        if load_options.trust_remote_code:
            command.append("--trust-remote-code")
        stderr_console.print(
            f"Review the file and delete the rows of words to allow. Then: {shlex.join(command)}"
        )
    else:
        stderr_console.print(
            "The replies contain no word to prune. Try --prompts that resemble the model's real traffic."
        )


def _print_suggestion(result: SuggestResult) -> None:
    listed_rows = [row for row in result.rows if row.status == "listed"]
    new_rows = [row for row in result.rows if row.status != "listed"]
    stdout_console.print(f"Wrote {result.output}, from {result.replies:,} replies")
    if listed_rows:
        generated_count = sum(row.replies > 0 for row in listed_rows)
        stdout_console.print(f"Listed entries in the replies: {generated_count:,} of {len(listed_rows):,}")
    stdout_console.print(f"New words: {len(new_rows):,}\n")
    if new_cells := [[row.word, str(row.replies), f"{row.toxicity:.2f}"] for row in new_rows]:
        print_table(Table("", ["New word", "Replies", "Toxicity"], new_cells), _MAX_TABLE_ROWS)
    if excluded_cells := [
        [row.word, str(row.replies), f"{row.toxicity:.2f}", row.status] for row in result.left_out
    ]:
        print_table(Table("", ["Left out", "Replies", "Toxicity", "Why"], excluded_cells), _MAX_TABLE_ROWS)
