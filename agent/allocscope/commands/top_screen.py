"""The live screen of `top`. Samples are taken on a thread, so that a slow agent never holds up a key."""

import contextlib
import curses
import logging
import math
import queue
import threading
import time
from collections import deque

from allocscope.commands import top_rows, top_table
from allocscope.commands.layout import fit
from allocscope.commands.source import Source
from allocscope.commands.top_rows import GROUPINGS, Row
from allocscope.commands.top_table import SORTS, Choice, Table
from allocscope.errors import UserError
from allocscope.model.window import Window

_KEY_POLL_MILLISECONDS = 100
_REFRESH_SECONDS = 2
# Each sample that is kept takes as much memory as a scrape.
_MAX_STEPS = 6
_ESCAPE = "\x1b"
_SORT_KEYS = {
    "n": "name",
    "c": "cpu",
    "r": "reservation",
    "m": "memory",
    "k": "requests",
    "b": "bytes",
    "s": "syncs",
    "p": "scans",
}
_HELP = """\
Keys
  Left, Right  sort by the next column      Tab  sum by owner, alloc, job, role
  Up, Down     scroll; also PgUp and PgDn   /    filter by name, id or PID
  Space        pause                        q    quit

Columns, each with the key that sorts by it
  c  CPU %        100 is one core
  r  CPU RSV%     what the tasks use, as a share of what they reserve
  m  MEM PRIV     private memory, without the binary that Nomad's helpers share
  k  CONSUL RQ/s  requests to Consul
  b  CONSUL B/s   bytes to and from Consul
  s  SYNC /s      calls of fsync and fdatasync
  p  SCAN /s      listings of /proc
  n  the name
  A wider terminal adds MHz, the wait for a CPU, RSS, connections and disk.
  A ? is a figure that the agent cannot measure; see 'allocscope check'.

Press any key to go back."""


class Screen:
    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self.window: Window | None = None
        self.rows: list[Row] = []
        self.problem = ""
        self.offset = 0
        self.page = 1
        self.paused = self.typing = self.helping = False

    def run(self, terminal: "curses.window", updates: "queue.SimpleQueue[Window | Exception]") -> None:
        with contextlib.suppress(curses.error):
            curses.use_default_colors()
            curses.curs_set(0)
        curses.set_escdelay(25)
        terminal.timeout(_KEY_POLL_MILLISECONDS)
        self.draw(terminal)
        while True:
            try:
                key = terminal.get_wch()
            except curses.error:
                if updates.empty():
                    continue
            else:
                if not self.press(key):
                    return
            while not updates.empty():
                self.update(updates.get())
            self.draw(terminal)

    def update(self, update: Window | Exception) -> None:
        if isinstance(update, UserError):
            self.problem = f"Not current: {update}"
        elif isinstance(update, Exception):
            raise update
        elif not self.paused:
            self.window = update
            self.problem = "The agent has restarted; counting from then." if update.restarts else ""
            self._regroup()

    def press(self, key: str | int) -> bool:
        """Act on a key. False means quit."""
        choice = self.choice
        moves = {
            curses.KEY_UP: -1,
            curses.KEY_DOWN: 1,
            curses.KEY_PPAGE: -self.page,
            curses.KEY_NPAGE: self.page,
            curses.KEY_HOME: -len(self.rows),
            curses.KEY_END: len(self.rows),
        }
        if key == curses.KEY_RESIZE:
            return True
        if self.helping:
            self.helping = False
        elif isinstance(key, int) and key in moves:
            self.offset += moves[key]
            return True
        elif self.typing:
            self._type(key)
        elif key in ("q", "Q"):
            return False
        elif key in (curses.KEY_LEFT, curses.KEY_RIGHT, "<", ">"):
            step = 1 if key in (curses.KEY_RIGHT, ">") else -1
            choice.sort = SORTS[(SORTS.index(choice.sort) + step) % len(SORTS)]
        elif key in ("\t", curses.KEY_BTAB):
            step = 1 if key == "\t" else -1
            choice.grouping = GROUPINGS[(GROUPINGS.index(choice.grouping) + step) % len(GROUPINGS)]
            self._regroup()
        elif key == _ESCAPE:
            choice.filter = ""
        elif key in _SORT_KEYS:
            choice.sort = _SORT_KEYS[str(key)]
        else:
            self.paused ^= key == " "
            self.typing, self.helping = key == "/", key in ("?", "h")
            return True
        self.offset = 0
        return True

    def draw(self, terminal: "curses.window") -> None:
        terminal.erase()
        height, width = terminal.getmaxyx()

        def put(y: int, text: str, attribute: int = 0, x: int = 0) -> None:
            # curses complains about the last cell, and about a screen too small for the heading.
            with contextlib.suppress(curses.error):
                terminal.addnstr(y, x, text, max(0, width - x), attribute)

        if self.helping or not self.window:
            for y, line in enumerate(
                _HELP.splitlines() if self.helping else [self.problem or "Measuring..."]
            ):
                put(y, line)
            return
        rows = top_table.select(self.rows, self.choice)
        table = Table(rows, self.choice, width)
        summary = top_table.summary(self.window)
        for y, line in enumerate(summary):
            put(y, line, curses.A_BOLD if y == 0 else 0)
        x, span = table.span(self.choice.sort)
        for y, line in enumerate(table.heading(), len(summary)):
            put(y, line.ljust(width), curses.A_REVERSE)
        put(y, line[x : x + span], curses.A_BOLD, x)
        top = len(summary) + 2
        self.page = max(1, height - top - 1)
        self.offset = max(0, min(self.offset, len(rows) - self.page))
        for y, row in enumerate(rows[self.offset : self.offset + self.page], top):
            put(y, table.line(row))
            with contextlib.suppress(curses.error):
                terminal.chgat(y, x, span, curses.A_BOLD)
        put(height - 1, self._status(len(rows), width), curses.A_REVERSE if self.problem else curses.A_DIM)

    def _status(self, total: int, width: int) -> str:
        choice = self.choice
        if self.typing:
            return fit(f"Filter: {choice.filter}_   Enter keeps it, Esc clears it", width)
        if self.problem:
            return fit(self.problem.partition(";")[0], width)
        place = f"{min(self.offset + 1, total)}-{min(self.offset + self.page, total)} of {total}"
        place = f"{'PAUSED  ' * self.paused}{place}"
        keys = f"Tab by {choice.grouping}  <> {choice.sort}  /{choice.filter or ' filter'}  ? help  q quit"
        return f"{fit(keys, max(1, width - len(place) - 1))} {place}"

    def _type(self, key: str | int) -> None:
        choice = self.choice
        if key in (curses.KEY_BACKSPACE, "\x7f", "\b"):
            choice.filter = choice.filter[:-1]
        elif key in ("\n", curses.KEY_ENTER, _ESCAPE):
            self.typing = False
            choice.filter = "" if key == _ESCAPE else choice.filter
        elif isinstance(key, str) and key.isprintable():
            choice.filter += key

    def _regroup(self) -> None:
        if self.window:
            self.rows = top_rows.rows(self.window, self.choice.grouping)


def show(agent: Source, choice: Choice, seconds: float) -> None:
    updates: queue.SimpleQueue[Window | Exception] = queue.SimpleQueue()
    # Held while sampling. It is taken for good at the end, as temporary probes are about to be unloaded.
    sampling = threading.Lock()

    def take_samples() -> None:
        # The window slides, so the table moves at each refresh while a 5 s poller stays in it.
        steps = min(math.ceil(seconds / _REFRESH_SECONDS), _MAX_STEPS)
        recent = deque([agent.first], maxlen=steps + 1)
        due = agent.first.steady_time
        while True:
            due = max(due + seconds / steps, time.monotonic())
            time.sleep(max(0, due - time.monotonic()))
            try:
                with sampling:
                    recent.append(agent.sample())
                updates.put(Window(recent[0]).extend(recent[-1]))
            except Exception as error:
                updates.put(error)

    # Temporary probes log, which would write across the screen. The summary shows a probe that fails.
    logging.disable()
    threading.Thread(target=take_samples, daemon=True).start()
    try:
        curses.wrapper(Screen(choice).run, updates)
    except curses.error as error:
        raise UserError(
            f"this terminal cannot show a live table ({error})", "set TERM, or use --once"
        ) from None
    finally:
        sampling.acquire(timeout=1)
