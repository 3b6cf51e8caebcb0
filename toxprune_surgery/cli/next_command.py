"""Suggest the command to run after a prune, with the user's options, quoted for the shell."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING

from toxprune_surgery.generation.options import PromptOptions
from toxprune_surgery.hardening.options import Hardening
from toxprune_surgery.masking.options import MaskingOptions
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.planning.options import SelectionOptions
from toxprune_surgery.utils.options import Options, to_flag_name
from toxprune_surgery.wordlist.options import WordListOptions
from toxprune_surgery.writer.options import OutputOptions

if TYPE_CHECKING:
    from toxprune_surgery.pruning.prune import PruneResult

_NON_GENERATIVE_ARCHITECTURE = re.compile(r"\w+For(MaskedLM|PreTraining|QuestionAnswering|\w+Classification)")


@dataclass(frozen=True)
class NextCommand:
    """A suggested shell command, and a phrase that describes its purpose."""

    purpose: str
    command: str


@dataclass(frozen=True)
class PruneInvocation:
    """The arguments of a `toxprune prune` call, from the command line and the config file."""

    model: str
    wordlist: Sequence[str]
    wordlist_options: WordListOptions
    selection_options: SelectionOptions
    masking_options: MaskingOptions
    hardening_options: Hardening
    prompt_options: PromptOptions
    output_options: OutputOptions
    load_options: LoadOptions

    def get_next_command(self, result: PruneResult) -> NextCommand | None:
        """Suggest `audit` after hardening, else `prune --harden`, or None if hardening cannot apply."""
        if result.hardening:
            # Omit --prompts, which are hardening's training data.
            model_directory = (
                f"./{result.output}" if str(result.output).startswith("-") else str(result.output)
            )
            audit_command = self._format_command(
                "audit", model_directory, self.wordlist_options, replace(self.load_options, revision=None)
            )
            return NextCommand("measure it on more replies", audit_command)
        architectures = result.plan.checkpoint.configs.model.raw.get("architectures") or ()
        if not self.wordlist or any(
            _NON_GENERATIVE_ARCHITECTURE.fullmatch(str(name)) for name in architectures
        ):
            return None
        prune_command = self._format_command(
            "prune",
            self.model,
            self.wordlist_options,
            replace(self.selection_options, fraction=1.0),  # --harden rejects other values
            self.masking_options,
            self.prompt_options,
            replace(
                self.output_options, dry_run=False, overwrite=self.output_options.overwrite or result.written
            ),
            self.load_options,
            replace(self.hardening_options, harden=True),
        )
        return NextCommand(
            "harden it, so that it seldom spells the words (this takes minutes or more)", prune_command
        )

    def _format_command(self, command_name: str, model: str, *option_groups: Options) -> str:
        wordlist_arguments = [argument for name in self.wordlist for argument in ("--wordlist", name)]
        option_arguments = [argument for group in option_groups for argument in _format_arguments(group)]
        return shlex.join(["toxprune", command_name, model, *wordlist_arguments, *option_arguments])


def _format_arguments(group: Options) -> Iterator[str]:
    """Yield the command-line arguments for the fields of `group` that differ from their defaults."""
    for option_field in fields(group):
        value, flag = getattr(group, option_field.name), to_flag_name(option_field.name)
        if value == option_field.default:
            continue
        if value is True:
            yield flag
        else:
            for item in value if isinstance(value, tuple) else [value]:
                yield from (flag, str(item))
