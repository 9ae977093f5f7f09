"""The live screen of `top`. Samples are taken on a thread, so that a slow agent never holds up a key."""

import contextlib
import curses
import logging
import os
import queue
import sys
import threading
from collections.abc import Callable
from operator import methodcaller

from allocscope.commands import top_columns, top_table
from allocscope.commands.layout import fit
from allocscope.commands.top_allocation import AllocationPage
from allocscope.commands.top_feed import Feed, HostView, View
from allocscope.commands.top_rows import Key, Row
from allocscope.commands.top_table import SORTS, Choice, Table
from allocscope.errors import UserError

_KEY_POLL_MILLISECONDS = 100
# A column stays this long after its last figure stood out, so that the table does not jump.
_LINGER_SECONDS = 30
_ESCAPE = "\x1b"
_ENTER = ("\n", curses.KEY_ENTER)
_SORT_KEYS = {
    "n": "name",
    "c": "cpu",
    "r": "reservation",
    "t": "throttled",
    "m": "memory",
    "l": "limit",
    "i": "received",
    "o": "sent",
    "d": "read",
    "w": "written",
    "k": "requests",
    "b": "bytes",
    "s": "syncs",
    "p": "scans",
}
Move = Callable[[Feed], object]
_MOVES: dict[str | int, Move] = {
    "[": methodcaller("step", -1),
    "]": methodcaller("step", 1),
    "{": methodcaller("step", -60),
    "}": methodcaller("step", 60),
    "F": methodcaller("seek_finding", -1),
    "f": methodcaller("seek_finding", 1),
    "=": methodcaller("return_to_present"),
}
_HELP = """\
Left, Right  sort by the next column      Tab    sum by owner, alloc, job, role
Up, Down     move; also PgUp and PgDn     Enter  open the row; Esc goes back
/            filter by name, id or PID    Space  pause      q  quit
[ ]  { }     a step in time; 10 minutes   F f    last or next warning   =  now

Columns, with the keys that sort by them (n sorts by name)
c    CPU %, MHz, WAIT  100 is one core; WAIT is the time spent waiting for one
r    CPU RSV%          what the tasks use, as a share of what they reserve
t    CPU THR%          the share of its periods in which a task hit its quota
m    MEM USED          memory that cannot be dropped; shared pages count once
l    MEM LIM%          that as a share of the limit, at which the task is killed
     MEM RSS, FLTS     memory as ps shows it; major page faults a second
i o  TCP IN, OUT       bytes a second
d w  DISK READ, WRIT   bytes a second
k b  CONSUL RQ/s, B/s  requests and bytes a second; CONN is open connections
s p  SYNC, SCAN        calls of fsync and fdatasync; listings of /proc
     NUM               processes, threads, zombies and open files

A narrow terminal shows first the columns in which something stands out.
A ? is a figure that the agent cannot measure; see 'allocscope check'.
Press any key to go back."""


class Screen:
    def __init__(self, choice: Choice, ask: Callable[[Move], None]) -> None:
        self.choice = choice
        self._ask = ask
        self.view: View | None = None
        self.rows: list[Row] = []
        self.problem = ""
        self.offset = self.cursor = 0
        self.page = 1
        # The row under the cursor once the user has moved it. The cursor follows it as the order changes.
        self.followed: Key | None = None
        self.opened: AllocationPage | None = None
        self._stood_out: dict[str, float] = {}
        self._harm_style = curses.A_UNDERLINE
        self.paused = self.typing = self.helping = False

    def run(self, terminal: "curses.window", updates: "queue.SimpleQueue[View | Exception]") -> None:
        with contextlib.suppress(curses.error):
            curses.use_default_colors()
            curses.curs_set(0)
            if not os.environ.get("NO_COLOR"):
                curses.init_pair(1, curses.COLOR_RED, -1)
                self._harm_style = curses.color_pair(1)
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

    def update(self, update: View | Exception) -> None:
        if isinstance(update, UserError):
            self.problem = f"Not current: {update}"
        elif isinstance(update, Exception):
            raise update
        elif not self.paused:
            self.view, self.problem = update, update.notice
            if self.choice.grouping not in update.groupings:
                self.choice.grouping = update.groupings[0]
            self._regroup()
            if self.opened and isinstance(update, HostView):
                self.opened.update(update.window)

    def press(self, key: str | int) -> bool:
        """Act on a key. False means quit."""
        choice = self.choice
        before = choice.grouping, choice.sort
        moves = {
            curses.KEY_UP: -1,
            curses.KEY_DOWN: 1,
            curses.KEY_PPAGE: -self.page,
            curses.KEY_NPAGE: self.page,
            curses.KEY_HOME: -sys.maxsize,
            curses.KEY_END: sys.maxsize,
        }
        if key == curses.KEY_RESIZE:
            return True
        if self.helping:
            self.helping = False
            return True
        if isinstance(key, int) and key in moves:
            self._move(moves[key])
            return True
        if self.typing:
            self._type(key)
        elif key in ("q", "Q"):
            return False
        elif key in _MOVES:
            self._request(_MOVES[key])
            return True
        elif self.opened:
            self.paused ^= key == " "
            self.helping = key in ("?", "h")
            if key in (_ESCAPE, curses.KEY_LEFT, *_ENTER):
                self.opened = None
            return True
        elif key in _ENTER:
            self._open()
            return True
        elif key in (curses.KEY_LEFT, curses.KEY_RIGHT, "<", ">"):
            step = 1 if key in (curses.KEY_RIGHT, ">") else -1
            choice.sort = SORTS[(SORTS.index(choice.sort) + step) % len(SORTS)]
        elif key in ("\t", curses.KEY_BTAB) and self.view:
            step, groupings = 1 if key == "\t" else -1, self.view.groupings
            choice.grouping = groupings[(groupings.index(choice.grouping) + step) % len(groupings)]
            self._regroup()
        elif key == _ESCAPE:
            if not choice.filter:
                self._ask(methodcaller("enter", None))
            choice.filter = ""
        elif key in _SORT_KEYS:
            choice.sort = _SORT_KEYS[str(key)]
        else:
            self.paused ^= key == " "
            self.typing, self.helping = key == "/", key in ("?", "h")
            return True
        # The fleet's rows are fetched for one grouping and one sort.
        if self.view and not isinstance(self.view, HostView) and before != (choice.grouping, choice.sort):
            self._request(lambda _: None)
        self.cursor, self.followed = 0, None
        return True

    def draw(self, terminal: "curses.window") -> None:
        terminal.erase()
        height, width = terminal.getmaxyx()
        if self.helping or not self.view:
            for y, line in enumerate(
                _HELP.splitlines() if self.helping else [self.problem or "Measuring..."]
            ):
                _put(terminal, y, line)
            return
        status = (
            self._draw_page(terminal, self.opened) if self.opened else self._draw_table(terminal, self.view)
        )
        _put(
            terminal,
            height - 1,
            self._status(*status, width),
            curses.A_REVERSE if self.problem else curses.A_DIM,
        )

    def _draw_table(self, terminal: "curses.window", view: View) -> tuple[str, str]:
        height, width = terminal.getmaxyx()
        choice, rows = self.choice, top_table.select(self.rows, self.choice)
        table = Table(rows, choice, width, notable=self._notable(rows, view.end))
        summary = view.summary()
        for y, line in enumerate(summary):
            _put(terminal, y, line, curses.A_BOLD if y == 0 else 0)
        for y, line in enumerate(table.heading(), len(summary)):
            _put(terminal, y, line.ljust(width), curses.A_REVERSE)
        _restyle(terminal, y, table.span(choice.sort), curses.A_BOLD)
        top = len(summary) + 2
        self.page = max(1, height - top - 1)
        self.cursor = next((at for at, row in enumerate(rows) if row.key == self.followed), self.cursor)
        self.cursor = max(0, min(self.cursor, len(rows) - 1))
        self.offset = max(
            0, self.cursor - self.page + 1, min(self.offset, self.cursor, len(rows) - self.page)
        )
        for y, row in enumerate(rows[self.offset : self.offset + self.page], top):
            style = curses.A_REVERSE if y - top + self.offset == self.cursor else 0
            _put(terminal, y, table.line(row), style)
            _restyle(terminal, y, table.span(choice.sort), style | curses.A_BOLD)
            for span in table.harm(row):
                _restyle(terminal, y, span, style | curses.A_BOLD | self._harm_style)
        keys = f"Tab by {choice.grouping}  <> {choice.sort}  /{choice.filter or ' filter'}"
        return f"{keys}  [] time  ? help  q quit", self._place(self.offset, len(rows))

    def _draw_page(self, terminal: "curses.window", page: AllocationPage) -> tuple[str, str]:
        height, width = terminal.getmaxyx()
        lines = page.lines(width)
        self.page = max(1, height - 1)
        page.offset = max(0, min(page.offset, len(lines) - self.page))
        for y, (text, is_heading) in enumerate(lines[page.offset : page.offset + self.page]):
            _put(terminal, y, text.ljust(width), curses.A_REVERSE if is_heading else 0)
        return "Esc back  ? help  q quit", self._place(page.offset, len(lines))

    def _notable(self, rows: list[Row], now: float) -> list[str]:
        present = dict.fromkeys(top_columns.standing_out(rows), now)
        earlier = {name: time for name, time in self._stood_out.items() if abs(now - time) < _LINGER_SECONDS}
        self._stood_out = present | earlier | present
        return list(self._stood_out)

    def _place(self, offset: int, total: int) -> str:
        return (
            f"{'PAUSED  ' * self.paused}{min(offset + 1, total)}-{min(offset + self.page, total)} of {total}"
        )

    def _status(self, keys: str, place: str, width: int) -> str:
        if self.typing:
            return fit(f"Filter: {self.choice.filter}_   Enter keeps it, Esc clears it", width)
        if self.problem:
            return fit(self.problem.partition(";")[0], width)
        return f"{fit(keys, max(1, width - len(place) - 1))} {place}"

    def _move(self, lines: int) -> None:
        if self.opened:
            self.opened.offset += lines
        elif rows := top_table.select(self.rows, self.choice):
            self.cursor = max(0, min(self.cursor + lines, len(rows) - 1))
            self.followed = rows[self.cursor].key if self.cursor else None

    def _open(self) -> None:
        """An allocation gets its page. A job or a role is replaced by the rows that it sums."""
        choice, rows = self.choice, top_table.select(self.rows, self.choice)
        if not rows or not self.view:
            return
        row = rows[min(self.cursor, len(rows) - 1)]
        if not isinstance(self.view, HostView):
            choice.filter, self.cursor, self.followed = "", 0, None
            self._request(methodcaller("enter", row))
        elif len(row.alloc_ids) == 1 and choice.grouping != "role":
            self.opened = AllocationPage(min(row.alloc_ids), self.view.window)
        elif choice.grouping != "owner":
            choice.grouping, choice.filter = ("alloc", row.name) if row.name else ("owner", row.key.role)
            self.cursor, self.followed = 0, None
            self._regroup()

    def _type(self, key: str | int) -> None:
        choice = self.choice
        if key in (curses.KEY_BACKSPACE, "\x7f", "\b"):
            choice.filter = choice.filter[:-1]
        elif key in (*_ENTER, _ESCAPE):
            self.typing = False
            choice.filter = "" if key == _ESCAPE else choice.filter
        elif isinstance(key, str) and key.isprintable():
            choice.filter += key

    def _regroup(self) -> None:
        if self.view:
            self.rows = self.view.rows(self.choice.grouping)

    def _request(self, move: Move) -> None:
        self.paused, self.problem = False, "Reading..."
        self._ask(move)


def _put(terminal: "curses.window", y: int, text: str, style: int = 0) -> None:
    # curses complains about the last cell, and about a screen too small for the heading.
    with contextlib.suppress(curses.error):
        terminal.addnstr(y, 0, text, terminal.getmaxyx()[1], style)


def _restyle(terminal: "curses.window", y: int, span: tuple[int, int], style: int) -> None:
    with contextlib.suppress(curses.error):
        terminal.chgat(y, *span, style)


def show(feed: Feed, first: View | None, choice: Choice) -> None:
    updates: queue.SimpleQueue[View | Exception] = queue.SimpleQueue()
    moves: queue.SimpleQueue[Move] = queue.SimpleQueue()
    # Held while sampling. It is taken for good at the end, as temporary probes are about to be unloaded.
    sampling = threading.Lock()

    def take_samples() -> None:
        wait = feed.seconds_to_refresh() if first else 0
        while True:
            wanted = []
            with contextlib.suppress(queue.Empty):
                wanted.append(moves.get(timeout=wait))
                # A key that is held down gets one table, and not one for each repeat.
                while True:
                    wanted.append(moves.get_nowait())
            try:
                with sampling:
                    for move in wanted:
                        move(feed)
                    updates.put(feed.view())
            except Exception as error:
                updates.put(error)
            wait = feed.seconds_to_refresh()

    screen = Screen(choice, moves.put)
    if first:
        screen.update(first)
    # Temporary probes log, which would write across the screen. The summary shows a probe that fails.
    logging.disable()
    threading.Thread(target=take_samples, daemon=True).start()
    try:
        curses.wrapper(screen.run, updates)
    except curses.error as error:
        raise UserError(
            f"this terminal cannot show a live table ({error})", "set TERM, or use --once"
        ) from None
    finally:
        sampling.acquire(timeout=1)
