"""Work on several threads that Ctrl-C need not wait for, as it must for those of concurrent.futures."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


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
