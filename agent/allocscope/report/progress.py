"""Progress on standard error: a bar for each environment in a terminal, a line for each stage elsewhere."""

import sys
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from allocscope.model.text import printable


class TerminalProgress:
    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            *(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
            console=console,
            transient=True,
        )
        self._animated = console.is_interactive
        self._tasks: dict[str, TaskID] = {}

    def __enter__(self) -> Self:
        if self._animated:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._animated:
            self._bars.stop()

    def stage(self, environment: str, doing: str, total: int) -> None:
        text = f"{printable(environment)}: {doing}"
        if environment not in self._tasks:
            self._tasks[environment] = self._bars.add_task(text)
        self._bars.reset(self._tasks[environment], description=text, total=total)
        if not self._animated:
            sys.stderr.write(f"{text}\n")

    def advance(self, environment: str) -> None:
        self._bars.advance(self._tasks[environment])

    def finish(self, environment: str) -> None:
        if environment in self._tasks:
            self._bars.remove_task(self._tasks.pop(environment))
