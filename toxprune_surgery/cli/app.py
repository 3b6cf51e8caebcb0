"""The `toxprune` command. Each subcommand imports its implementation lazily, so that `--help` is fast."""

import gc
import io
import signal
import sys
from importlib import import_module
from typing import Annotated, Any, TextIO

import typer
from rich.text import Text
from typer.core import TyperGroup

from toxprune_surgery.cli.console import stderr_console
from toxprune_surgery.cli.flags import GroupedHelpCommand, build_command_callback
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.garbage_collection import defer_garbage_collection

_COMMAND_NAMES = ("prune", "verify", "inspect", "generate", "audit", "suggest", "eval", "ratings", "push")


class _LazyCommandGroup(TyperGroup):
    """A group that imports and builds only the requested command, to reduce start-up time."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_COMMAND_NAMES)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _COMMAND_NAMES:
            self.commands = dict.fromkeys(
                _COMMAND_NAMES, self
            )  # typer takes its "Did you mean" suggestions from these keys
            return None
        module = import_module(f"toxprune_surgery.cli.{'evaluate' if cmd_name == 'eval' else cmd_name}")
        command_app = typer.Typer(add_completion=False, rich_markup_mode=None)
        command_app.command(cmd_name, cls=GroupedHelpCommand)(build_command_callback(module.run_command))
        return typer.main.get_command(command_app)


app = typer.Typer(
    cls=_LazyCommandGroup, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"toxprune {version('toxprune')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Delete toxic tokens from a transformers checkpoint, and check the result."""


class _BrokenPipeSafeFile(io.FileIO):
    """A file that discards writes after the read end of its pipe is closed."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def _wrap_output_stream(stream: TextIO) -> TextIO:
    """Ignore broken pipes, so that `toxprune ... | head` neither aborts nor changes the exit code."""
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    stream.reconfigure(errors="backslashreplace")  # tokens can contain any character
    if stream.isatty() or stream.seekable():
        return stream
    pipe = io.BufferedWriter(_BrokenPipeSafeFile(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)


@defer_garbage_collection()
def main() -> None:
    # Raise KeyboardInterrupt on SIGTERM, so that a cancelled CI job cleans up as on Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # nohup ignores it
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    # File-copying threads reacquire the GIL after each read, which takes up to 5 ms by default.
    sys.setswitchinterval(0.0001)
    sys.stdout, sys.stderr = _wrap_output_stream(sys.stdout), _wrap_output_stream(sys.stderr)
    try:
        app(prog_name="toxprune")
    except (ToxPruneError, OSError) as error:
        stderr_console.print(Text.assemble(("Error: ", "bold red"), str(error)))
        sys.exit(getattr(error, "exit_code", 1))
    finally:
        # gc.freeze() skips the garbage collection at exit, but triton would report its objects as leaked.
        if "triton" not in sys.modules:
            gc.freeze()
