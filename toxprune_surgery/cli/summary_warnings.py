"""Collect the warnings that are printed on the terminal, and format them for a Markdown summary."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from sys import maxsize

from toxprune_surgery.reporting.tables import to_code_span


@contextmanager
def capture_warnings() -> Iterator[list[str]]:
    """Yield a list that receives the package's logged warnings when the block exits."""
    logger, handler = logging.getLogger("toxprune_surgery"), BufferingHandler(maxsize)
    handler.setLevel(logging.WARNING)
    messages: list[str] = []
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        messages += [record.getMessage() for record in handler.buffer]


def format_warning_paragraphs(warnings: Iterable[str], logged_warnings: Iterable[str]) -> list[str]:
    """Format one paragraph per warning. `logged_warnings` quote user files, so they become code spans."""
    return [f"**Warning:** {warning}" for warning in (*warnings, *map(to_code_span, logged_warnings))]
