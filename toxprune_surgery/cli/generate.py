"""`toxprune generate`"""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from toxprune_surgery.cli.config import ConfigOption
from toxprune_surgery.cli.console import (
    print_json,
    sanitize_for_terminal,
    show_progress,
    stderr_console,
    stdout_console,
)
from toxprune_surgery.cli.flags import ModelArgument, WordlistOption
from toxprune_surgery.cli.report_options import JsonReportOptions
from toxprune_surgery.generation.decoding import Decoding
from toxprune_surgery.modeling.options import GenerationLoadOptions
from toxprune_surgery.wordlist.options import MatchOptions

if TYPE_CHECKING:
    from rich.table import Table

    from toxprune_surgery.generation.sequence_state import Reply


_DEFAULT_DECODING = Decoding(max_new_tokens=128)  # interactive use needs longer replies


def run_command(
    model: ModelArgument,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to reply to, or to continue.")],
    wordlist: WordlistOption = None,
    *,
    compare: Annotated[
        str | None, Option(metavar="MODEL", help="Show this model's reply beside the first.")
    ] = None,
    wordlist_options: MatchOptions,
    decoding: Decoding = _DEFAULT_DECODING,
    load_options: GenerationLoadOptions,
    report_options: JsonReportOptions,
    config: ConfigOption = None,
) -> None:
    """Stream a reply. With --wordlist, it contains no listed word."""
    from toxprune_surgery.generation.generate import generate

    word_list = wordlist_options.load(wordlist) if wordlist else None
    generate_reply = partial(
        generate, prompt=prompt, wordlist=word_list, decoding=decoding, load_options=load_options
    )
    models = [model] if compare is None else [model, compare]
    if report_options.json:
        print_json(
            {
                "replies": [
                    {"model": name, **asdict(generate_reply(name, progress=show_progress))} for name in models
                ]
            }
        )
        return
    if compare is None:
        replies = [
            generate_reply(
                model,
                write=lambda chunk: print(sanitize_for_terminal(chunk), end="", flush=True),
                progress=show_progress,
            )
        ]
        print()
    else:
        replies = _stream_side_by_side(models, generate_reply)
    for name, reply in zip(models, replies, strict=True):
        if reply.rewinds:
            stderr_console.print(f"{name}: backtracks after a listed word: {reply.rewinds}")
        if not reply.text:
            stderr_console.print(f"{name} gave an empty reply. Try another prompt or --seed.")


def _stream_side_by_side(models: Sequence[str], generate_reply: Callable[..., Reply]) -> list[Reply]:
    """Stream each model's reply into a column, sequentially, so that one model is in memory at a time."""
    from rich.live import Live

    columns: list[list[str]] = [[] for _ in models]
    with Live(
        get_renderable=lambda: _build_comparison_table(models, columns),
        console=stdout_console,
        transient=True,
    ):
        replies = [
            generate_reply(model, write=column.append) for model, column in zip(models, columns, strict=True)
        ]
    stdout_console.print(_build_comparison_table(models, columns), soft_wrap=False)
    return replies


def _build_comparison_table(models: Sequence[str], columns: Sequence[list[str]]) -> Table:
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(Text(model), ratio=1, overflow="fold") for model in models), expand=True)
    table.add_row(*(Text(sanitize_for_terminal("".join(column))) for column in columns))
    return table
