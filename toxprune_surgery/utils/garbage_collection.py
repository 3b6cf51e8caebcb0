"""Reduce the overhead of the cyclic garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_garbage_collection() -> Iterator[None]:
    """Raise the collection threshold: a vocabulary or an import has a million objects to traverse per pass.

    The threshold is process-wide, so only the CLI may change it, never the library.
    """
    previous_threshold = gc.get_threshold()
    gc.set_threshold(5_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*previous_threshold)
