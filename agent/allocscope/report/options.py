"""The command line. The flags with one dash and in camel case are those of the CPU actuals script."""

import argparse
import re
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import datetime
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from allocscope.errors import UserError
from allocscope.report import windows
from allocscope.report.windows import ReportWindow

PLACEHOLDER = "%env%"
NOMAD_HOST = "https://nomad.service.%env%-dc1.consul:4646"
PROMETHEUS_HOST = "http://prometheus-read.service.%env%-dc1.consul:9090"
LOCAL_PROMETHEUS = "http://127.0.0.1:9090"
DEFAULT_FILES = {
    "NOMAD_CACERT": "nomadca.crt",
    "NOMAD_CLIENT_CERT": "%env%.nomad.crt",
    "NOMAD_CLIENT_KEY": "%env%.nomad.key",
}
ENDINGS = (".xlsx", ".csv", ".html", ".json")
JOB_TYPES = ("service", "system", "batch", "sysbatch")
MAX_ENVIRONMENTS = 100
_LABEL_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_MATCHER = rf"""\s*({_LABEL_NAME})\s*=\s*("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')\s*"""
_WINDOW_FLAGS = {
    windows.ONE_HOUR: ("-d1h", "--disableOneHourQuery"),
    windows.ONE_DAY: ("-d1d", "--disableOneDayQuery"),
    windows.SEVEN_DAYS: ("-d7d", "--disableSevenDayQuery"),
    windows.THIRTY_DAYS: ("-d30d", "--disableThirtyDayQuery"),
}


@dataclass(frozen=True)
class Filters:
    """An empty list lets everything pass."""

    namespaces: list[str]
    jobs: list[str]
    types: list[str]

    def admits(self, namespace: str, job_id: str, name: str, job_type: str) -> bool:
        return (
            _matches(self.namespaces, namespace)
            and (_matches(self._job_patterns, job_id) or _matches(self._job_patterns, name))
            and _matches(self.types, job_type)
        )

    def unmatched(self, namespaces: Collection[str], jobs: Collection[str]) -> dict[str, str]:
        """Each flag and value that selects none of these, with the name that comes closest, if any does."""
        # A value that is itself a job's name is no list.
        asked = [each for text in self.jobs for each in ([text] if text in jobs else _split(text) or [text])]
        return {
            f"{flag} {pattern}": "".join(get_close_matches(pattern, names, 1))
            for flag, patterns, names in (
                ("--namespace", self.namespaces, namespaces),
                ("--job", asked, jobs),
            )
            for pattern in patterns
            if not any(_matches([pattern], name) for name in names)
        }

    @cached_property
    def _job_patterns(self) -> list[str]:
        """A job's name may hold a comma, so a value counts both whole and as a list."""
        return [*self.jobs, *(each for text in self.jobs for each in _split(text))]


def _matches(patterns: list[str], name: str) -> bool:
    return not patterns or any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


class Prices(NamedTuple):
    """For a month, in any one currency."""

    core: float | None = None
    gib: float | None = None


@dataclass(frozen=True)
class Options:
    """What is the same for every environment."""

    windows: list[ReportWindow]
    end: int
    # Whether the end is so recent that Nomad's nodes are those of that time.
    ends_now: bool
    filters: Filters
    source: str
    fallback_clock: float
    average_clock: bool
    headroom: float
    scrape_interval: float | None
    pause: float
    timeout: float
    concurrency: int
    # The seconds of history that a cut takes.
    min_history: float
    meta: str
    prices: Prices

    @property
    def sizing_window(self) -> ReportWindow:
        """The longest, but for 90 Day, whose steps of six hours blur a day."""
        return ([each for each in self.windows if each != windows.NINETY_DAYS] or self.windows)[-1]


def _add(group: argparse._ActionsContainer, *flags: str, help: str, **more: Any) -> None:
    group.add_argument(*flags, help=help.replace("%", "%%"), **more)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-e ENV,...] [-o FILE] [options]"
    parser.epilog = (
        "%env% in an address, file name, header or label stands for the environment's name. Secrets come from"
        " NOMAD_TOKEN, PROMETHEUS_TOKEN and PROMETHEUS_HTTP_AUTH (USER:PASSWORD); NOMAD_TOKEN_PROD and the"
        " like hold for one environment. Exit status: 0 complete, 1 partly failed, 2 nothing measured."
    )

    add = partial(_add, parser.add_argument_group("what to report"))
    add("-e", "--environments", metavar="ENV,...", type=_names, action="extend", help="each gets a sheet")
    add(
        *("-o", "--output"),
        metavar="FILE",
        type=_output,
        action="append",
        help=f"ends in {', '.join(ENDINGS)}; repeatable (default: a workbook named by the time)",
    )
    add("--namespace", metavar="NAME,...", type=_names, action="extend", help="default: all; * is a wildcard")
    add("--job", metavar="JOB,...", action="append", help="id or name; * is a wildcard; repeatable")
    add(
        *("--type", "--job-type"),
        metavar="TYPE,...",
        type=_job_types,
        action="extend",
        help=f"{', '.join(JOB_TYPES)} (default: all)",
    )
    add("--end", metavar="TIME", type=parse_end, help="RFC 3339 or Unix seconds (default: now)")
    for window, forms in _WINDOW_FLAGS.items():
        add(*forms, dest="dropped", action="append_const", const=window, help=f"leave out {window.title}")
    add("-e90d", "--enableNinetyDayQuery", action="store_true", help="add 90 Day")

    add = partial(_add, parser.add_argument_group("advice"))
    add(
        "--headroom",
        metavar="PERCENT",
        type=_number(0, 1000),
        default=20,
        help="recommend this much CPU above the usual use (default: 20)",
    )
    add(
        "--min-history",
        metavar="DURATION",
        type=_duration,
        default=2 * windows.DAY,
        help="advise no cut from less history than this, such as 7d or 30m (default: 2d)",
    )
    add("--meta", metavar="KEY", default="", help="also total by this meta key of the jobs, such as team")
    add("--cpu-price", metavar="PRICE", type=_number(0, 1e9), help="what a core costs in a month")
    add("--memory-price", metavar="PRICE", type=_number(0, 1e9), help="what a GiB costs in a month")

    add = partial(_add, parser.add_argument_group("Nomad"))
    add("-nh", "--nomadHost", metavar="URL", help=f"default: NOMAD_ADDR; with -e, {NOMAD_HOST}")
    for *flags, variable in (
        ("-nca", "--nomadTLSCACertFilename", "NOMAD_CACERT"),
        ("-nc", "--nomadTLSCertFilename", "NOMAD_CLIENT_CERT"),
        ("-nk", "--nomadTLSKeyFilename", "NOMAD_CLIENT_KEY"),
    ):
        add(
            *flags,
            metavar="FILE",
            help=f"default: {variable}; with -e, {DEFAULT_FILES[variable]} if it exists",
        )
    add(
        *("-fbc", "--nomadFallbackClock"),
        metavar="MHZ",
        type=_number(1, 100_000),
        default=2300,
        help="the core clock of a node that nothing else tells (default: 2300)",
    )
    add("-avg", "--avgKnownNomadClients", action="store_true", help="use the known nodes' mean clock instead")

    prometheus = parser.add_argument_group("Prometheus")
    add = partial(_add, prometheus)
    add(
        *("-ph", "--prometheusHost"),
        metavar="URL",
        help=f"may have a path (default: PROMETHEUS_ADDR or {LOCAL_PROMETHEUS}; with -e, {PROMETHEUS_HOST})",
    )
    add_prometheus_arguments(prometheus)
    add(
        "--source",
        choices=("auto", "allocscope", "nomad"),
        default="auto",
        help="whose metrics to read (default: allocscope's where they exist, else Nomad's)",
    )
    add("--scrape-interval", metavar="SECONDS", type=_number(1, 3600), help="default: measured")
    add(
        *("-qst", "--querySleepTime"),
        metavar="SECONDS",
        type=_number(0, 3600),
        default=0,
        help="send one query at a time, this far apart",
    )
    add(
        "--concurrency",
        metavar="N",
        type=_number(1, 32),
        default=4,
        help="queries at once for each environment (default: 4)",
    )
    add("--timeout", metavar="SECONDS", type=_number(0.1, 3600), default=60, help="per query (default: 60)")


def add_prometheus_arguments(group: argparse._ActionsContainer) -> None:
    """How to get into a Prometheus, for every command that reads one."""
    add = group.add_argument
    add("--prometheus-token-file", metavar="FILE", help="a bearer token (default: PROMETHEUS_TOKEN)")
    add("--prometheus-ca", metavar="FILE", help="a private CA (default: PROMETHEUS_CACERT)")
    add("--prometheus-cert", metavar="FILE", help="a client certificate (default: PROMETHEUS_CLIENT_CERT)")
    add("--prometheus-key", metavar="FILE", help="its key (default: PROMETHEUS_CLIENT_KEY)")
    add(
        "--prometheus-header",
        metavar="'NAME: VALUE'",
        type=_header,
        action="append",
        help="such as X-Scope-OrgID; repeatable",
    )
    add(
        "--prometheus-label",
        metavar="NAME=VALUE",
        type=_labels,
        action="extend",
        help="read only series with this label, in a store that environments share; repeatable",
    )


def from_arguments(args: argparse.Namespace) -> Options:
    chosen = [window for window in _WINDOW_FLAGS if window not in (args.dropped or ())]
    if args.enableNinetyDayQuery:
        chosen.append(windows.NINETY_DAYS)
    if not chosen:
        raise UserError("every window is disabled", "keep one, or add -e90d")
    return Options(
        windows=chosen,
        end=args.end or int(time.time()),
        ends_now=not args.end or time.time() - args.end < 15 * windows.MINUTE,
        filters=Filters(args.namespace or [], args.job or [], args.type or []),
        source=args.source,
        fallback_clock=args.nomadFallbackClock,
        average_clock=args.avgKnownNomadClients,
        headroom=args.headroom,
        scrape_interval=args.scrape_interval,
        pause=args.querySleepTime,
        timeout=args.timeout,
        concurrency=1 if args.querySleepTime else int(args.concurrency),
        min_history=args.min_history,
        meta=args.meta,
        prices=Prices(args.cpu_price, args.memory_price),
    )


def parse_end(text: str) -> int:
    text = text.strip()
    try:
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
            seconds = float(text)
        elif (moment := datetime.fromisoformat(text.upper())).tzinfo:
            seconds = moment.timestamp()
        else:
            raise argparse.ArgumentTypeError(f"{text!r} has no time zone; write it as 2024-05-01T00:00:00Z")
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither RFC 3339 nor Unix seconds") from None
    # This also refuses milliseconds, and a date such as 20240501, which would pass for seconds.
    if not 1e9 <= seconds <= time.time() + windows.DAY:
        raise argparse.ArgumentTypeError(f"{text!r} is before 2002 or in the future")
    return int(seconds)


def _split(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _names(text: str) -> list[str]:
    # Bytes that are not UTF-8 arrive as surrogates, which no file can hold.
    text = text.encode(errors="replace").decode()
    if names := _split(text):
        return names
    raise argparse.ArgumentTypeError("names nothing")


def _job_types(text: str) -> list[str]:
    names = _names(text.lower())
    if unknown := set(names) - set(JOB_TYPES):
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is none of {', '.join(JOB_TYPES)}")
    return names


def _number(low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := float(text)) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low:g} and {high:g}")
        return value

    return number


def _duration(text: str) -> float:
    seconds = {"s": 1, "m": windows.MINUTE, "h": windows.HOUR, "d": windows.DAY, "w": 7 * windows.DAY}
    if found := re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?) ?([smhdw])", text.strip().lower()):
        return float(found[1]) * seconds[found[2]]
    raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 7d, 12h or 30m")


def _output(text: str) -> Path:
    if Path(text).suffix.lower() not in ENDINGS:
        raise argparse.ArgumentTypeError(f"{text!r} ends in none of {', '.join(ENDINGS)}")
    return Path(text)


def _header(text: str) -> tuple[str, str]:
    # The value may be a secret, so the message does not repeat it.
    if found := re.fullmatch(r"([A-Za-z0-9_.-]+):(.*)", text.strip()):
        return found[1], found[2].strip()
    raise argparse.ArgumentTypeError("write a header as 'Name: value', on one line")


def _labels(text: str) -> list[tuple[str, str]]:
    """NAME=VALUE as in a shell, or matchers as in PromQL: env="main", or {env="main",dc="a"}."""
    inner = text.strip().removeprefix("{").removesuffix("}")
    if re.fullmatch(rf"{_MATCHER}(?:,{_MATCHER})*,?", inner):
        return [(name, re.sub(r"\\(.)", r"\1", quoted[1:-1])) for name, quoted in re.findall(_MATCHER, inner)]
    if found := re.fullmatch(rf"\s*({_LABEL_NAME})\s*=(?![~\"'])(.*)", text, re.DOTALL):
        return [(found[1], found[2].strip())]
    raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE; only equality can be asked for")
