"""`toxprune push`."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from toxprune_surgery.cli.console import print_json, show_progress, stderr_console, stdout_console
from toxprune_surgery.cli.report_options import JsonReportOptions
from toxprune_surgery.hub.options import PushOptions
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.options import to_flag_name
from toxprune_surgery.utils.text import format_truncated_list

if TYPE_CHECKING:
    from toxprune_surgery.hub.push import PushResult


def run_command(
    model_directory: Annotated[Path, Argument(metavar="DIR", help="An output of `toxprune prune`.")],
    repo: Annotated[str, Argument(metavar="REPO", help="The Hub repo, as NAMESPACE/NAME.")],
    *,
    push_options: PushOptions,
    report_options: JsonReportOptions,
) -> None:
    """Verify a pruned model and publish it on the Hub in one commit."""
    result = _push_with_progress(model_directory, repo, push_options)
    if report_options.json:
        print_json(result.to_json())
    else:
        print_push_result(result)


def push_after_prune(model_directory: Path, repo: str, push_options: PushOptions) -> PushResult:
    """Push for `prune --push`. An error names the command that retries the push without pruning again."""
    try:
        return _push_with_progress(model_directory, repo, push_options)
    except ToxPruneError as error:
        flags = [to_flag_name(name) for name, is_set in asdict(push_options).items() if is_set]
        command = shlex.join(["toxprune", "push", str(model_directory), repo, *flags])
        raise type(error)(f"{error}\nThe model is pruned, so only the push is left: {command}") from None


def print_push_result(result: PushResult) -> None:
    destination = f"{result.url} ({'private' if result.private else 'public'})"
    files_by_action = {
        "uploaded": result.uploaded,
        "copied from the source on the server": result.copied,
        "deleted": result.deleted,
    }
    if file_counts := ", ".join(
        f"{len(file_names)} {action}" for action, file_names in files_by_action.items() if file_names
    ):
        stdout_console.print(f"Pushed to {destination}. Files: {file_counts}.")
    else:
        stdout_console.print(f"{destination} already holds this model.")


def _push_with_progress(model_directory: Path, repo: str, push_options: PushOptions) -> PushResult:
    from toxprune_surgery.hub.push import push

    result = push(model_directory, repo, push_options=push_options, progress=show_progress)
    for warning in get_push_warnings(result):
        stderr_console.print(warning)
    return result


def get_push_warnings(result: PushResult) -> list[str]:
    warnings = []
    if result.kept:
        warnings.append(
            f"The repo keeps {format_truncated_list(result.kept)}, which the new card and manifest do not "
            "describe. Delete any that is unpruned or outdated."
        )
    if result.overwritten or result.deleted:
        warnings.append(
            "The repo's history still has the files that were replaced. To erase them for good, call "
            f"huggingface_hub.super_squash_history({result.repo!r})."
        )
    return warnings
