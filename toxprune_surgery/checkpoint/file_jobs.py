"""Run file I/O jobs concurrently, and cancel all of them on an error or Ctrl-C."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, as_completed
from threading import Event
from typing import Self

from toxprune_surgery.utils.progress import ProgressCallback

DEFAULT_THREAD_COUNT = min(max(os.process_cpu_count() or 2, 2), 4)


class FileJobExecutor:
    """A thread pool with cooperative cancellation. All threads have stopped when the `with` block exits."""

    def __init__(self, thread_count: int = DEFAULT_THREAD_COUNT) -> None:
        self._pool = ThreadPoolExecutor(thread_count)
        self._stopped = Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stopped.set()
        self._pool.shutdown(cancel_futures=True)

    def submit[Result](
        self, job: Callable[[ProgressCallback], Result], advance: ProgressCallback
    ) -> Future[Result]:
        """Start `job`. After the `with` block exits, its next progress report raises `CancelledError`."""

        def advance_unless_cancelled(amount: int) -> None:
            if self._stopped.is_set():
                raise CancelledError
            advance(amount)

        return self._pool.submit(job, advance_unless_cancelled)


def gather_results[Result](futures: Sequence[Future[Result]]) -> list[Result]:
    """Return the results in order, or raise the first error without waiting for the other jobs."""
    for future in as_completed(futures):
        future.result()
    return [future.result() for future in futures]


def run_concurrently[Result](
    jobs: Iterable[Callable[[ProgressCallback], Result]], advance: ProgressCallback
) -> list[Result]:
    with FileJobExecutor() as executor:
        return gather_results([executor.submit(job, advance) for job in jobs])
