"""The flags that choose a past window, and the history that they open."""

import argparse
import os
import time
from pathlib import Path
from typing import NamedTuple

from allocscope import settings
from allocscope.commands.checks.service import adopt_settings
from allocscope.commands.flags import Once
from allocscope.commands.source import DEFAULT_URL, Agent
from allocscope.errors import UserError
from allocscope.history import snapshot
from allocscope.history.archive import GAP_SECONDS, Archive
from allocscope.model.moments import clock_time, parse_moment
from allocscope.model.window import Window
from allocscope.net.client import NotListening

_TIME = "TIME is 03:00, 10m for ten minutes ago, 2026-01-31T03:00:00Z, or Unix seconds."


class Past(NamedTuple):
    archive: Archive
    start: float
    end: float
    # Of a snapshot.
    about: snapshot.About | None = None

    def window(self) -> Window:
        return self.archive.window(self.start, self.end)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("looking back", _TIME)
    group.add_argument("--at", action=Once, type=_time, metavar="TIME", help="the window ends then")
    group.add_argument("--since", action=Once, type=_time, metavar="TIME", help="the window starts then")
    group.add_argument(
        "--from", dest="snapshot", action=Once, metavar="FILE", help="read a file from 'allocscope snapshot'"
    )
    group.add_argument(
        "--history.dir",
        dest="history_directory",
        action="append",
        metavar="DIR",
        help="read these files (default: ask the agent, or read its files if it is down)",
    )


def is_asked(args: argparse.Namespace) -> bool:
    return any(value is not None for value in (args.at, args.since, args.snapshot, args.history_directory))


def open_past(args: argparse.Namespace, default_seconds: float) -> Past:
    refuse_two_sources(args)
    about = None
    if args.snapshot is not None:
        about, archive = snapshot.load(args.snapshot)
        if args.at is None and args.since is None and not getattr(args, "seconds", None):
            return Past(archive, about.start, about.end, about)
    else:
        archive = open_archive(args)
    now = archive.now
    if args.at is None and args.since is None:
        # A copy of the files, or those of an agent that has crashed, end before now.
        now = archive.span()[1]
    return Past(archive, *span(args, now, default_seconds), about)


def span(args: argparse.Namespace, now: float, default_seconds: float) -> tuple[float, float]:
    seconds = getattr(args, "seconds", None)
    at, since = (text and parse_moment(text, now) for text in (args.at, args.since))
    if args.at and args.since and seconds:
        raise UserError("--since, --at and --seconds are all given", "give two of them")
    for flag, moment in (("--at", at), ("--since", since)):
        if moment and moment > now + GAP_SECONDS:
            raise UserError(f"{flag} is {clock_time(moment)}, which is after {clock_time(now)}")
    if args.at:
        # Times are shown in whole seconds, and typing one back must find the same reading.
        end = at + 0.999 if at % 1 == 0 else at
        # With --at 03:10, --since 03:00 is on the same day, also at 03:05 of the next.
        if args.since and since > at and ":" in args.since:
            since = parse_moment(args.since, at)
    else:
        end = min(now, since + seconds) if args.since and seconds else now
    start = since if args.since else end - (seconds or default_seconds)
    if args.since and start >= end:
        raise UserError(f"--since is {clock_time(start)}, which is not before {clock_time(end)}")
    return start, end


def refuse_two_sources(args: argparse.Namespace) -> None:
    given = {
        "--from": args.snapshot,
        "--history.dir": args.history_directory,
        "--prometheus": vars(args).get("prometheus"),
        "--agent": vars(args).get("given_once", {}).get("agent"),
    }
    if len(sources := [flag for flag, value in given.items() if value is not None]) > 1:
        raise UserError(f"{' and '.join(sources)} name different sources", "give one")


def open_archive(args: argparse.Namespace) -> Archive:
    if not args.history_directory:
        try:
            return Agent.from_arguments(args).archive()
        except NotListening:
            if args.agent:
                raise
    environ = dict(os.environ)
    list(adopt_settings(environ))
    directory: Path = settings.from_arguments(args, environ).history_directory
    try:
        return Archive.in_directory(directory)
    except UserError as error:
        if args.history_directory:
            raise
        raise UserError(f"no agent listens at {DEFAULT_URL}; {error.cause}", error.remedy) from None


def _time(text: str) -> str:
    try:
        parse_moment(text, time.time())
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time. {_TIME[:-1]}") from None
    return text
