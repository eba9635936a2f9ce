"""Runs the blocking parts of a transfer side by side."""

import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import TypeVar

T = TypeVar("T")


def start_thread(work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's thread, this one does not keep the agent from exiting."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="transfer", daemon=True).start()
    return future


def both(first: Callable[[], T], second: Callable[[], T]) -> tuple[T, T]:
    """An error is raised at once, while the other function may still run."""
    one, other = start_thread(first), start_thread(second)
    for future in wait([one, other], return_when=FIRST_EXCEPTION).done:
        future.result()
    return one.result(), other.result()
