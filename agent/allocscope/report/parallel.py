"""Work on several threads that Ctrl-C need not wait for, as it must for those of concurrent.futures."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_turn = threading.Lock()
_thread = threading.local()


@contextmanager
def taking_turns() -> Iterator[None]:
    """For work on many small arrays. NumPy lets another thread in at each call, which costs more than it."""
    with _turn:
        _thread.has_turn = True
        try:
            yield
        finally:
            _thread.has_turn = False


@contextmanager
def waiting() -> Iterator[None]:
    """Lets the others have their turns meanwhile."""
    has_turn = getattr(_thread, "has_turn", False)
    if has_turn:
        _turn.release()
    try:
        yield
    finally:
        if has_turn:
            _turn.acquire()


def parallel_map(function: Callable[[T], R], items: Sequence[T], workers: int) -> list[R]:
    """Results in the order of the items. After an exception nothing more is begun, and it is raised here."""
    pending = iter(range(len(items)))
    results: dict[int, R] = {}
    errors: list[Exception] = []

    def work() -> None:
        for index in pending:
            if errors:
                return
            try:
                results[index] = function(items[index])
            except Exception as error:
                errors.append(error)

    threads = [threading.Thread(target=work, daemon=True) for _ in items[:workers]]
    for thread in threads:
        thread.start()
    for thread in threads:
        # Windows does not interrupt a join without a timeout.
        while thread.is_alive():
            thread.join(0.5)
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]
