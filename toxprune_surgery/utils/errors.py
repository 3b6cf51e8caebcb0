"""Errors that users can act on. Each message names the cause and the fix."""


class ToxPruneError(Exception):
    """Any error that a user can act on.

    Args:
        message: The cause and the fix.

    >>> try:
    ...     load_wordlist("missing.txt")
    ... except ToxPruneError as error:
    ...     print(error)
    Cannot read missing.txt: No such file or directory. Check the path.
    """

    exit_code = 1


class UsageError(ToxPruneError):
    """An option or argument is invalid, regardless of the contents of any file."""

    exit_code = 2


class CheckFailed(ToxPruneError):
    """A verification or an audit did not pass.

    Args:
        message: Each difference, or the rate and its limit.

    >>> Path("my-model-pruned/stray.bin").touch()
    >>> try:
    ...     verify("my-model-pruned", level="files").require()
    ... except CheckFailed as failure:
    ...     print(failure.exit_code)
    3
    """

    exit_code = 3
