"""Where samples come from: a running agent, or probes loaded for the occasion."""

import argparse
import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce

import msgspec

from allocscope import settings
from allocscope.commands.flags import Once
from allocscope.errors import UserError
from allocscope.history.archive import MAX_SEGMENT_BYTES, RECENT_PATH, Archive, SegmentList
from allocscope.history.segment import Segment
from allocscope.history.stored_form import SegmentName
from allocscope.history.writer import as_segment
from allocscope.model.metrics import BUILD_INFO, PREFIX
from allocscope.model.sample import Sample, parse
from allocscope.model.text import printable
from allocscope.model.window import Window
from allocscope.net.address import Address
from allocscope.net.client import HttpClient, NotListening
from allocscope.net.credentials import Certificates, SettingNames, read_secret

DEFAULT_PORT = 14646
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}"
TIMEOUT_SECONDS = 10
# The agent's bounds on series keep its largest scrape under 40 MB.
MAX_SCRAPE_BYTES = 128 * 2**20
# Pollers and scanning executors wake every 5 s: in a shorter window they come and go.
SHORTEST_WINDOW_SECONDS = 5

_OPTIONS = (
    ("agent", "URL", f"the agent to read (default: {DEFAULT_URL}); https://USER@HOST:PORT logs in"),
    ("agent.password-file", "FILE", "holds the password of the URL's user"),
    ("agent.ca-file", "FILE", "the CA that signed the agent's certificate"),
    ("agent.cert-file", "FILE", "a client certificate"),
    ("agent.key-file", "FILE", "the key of the client certificate"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "reaching the agent", "Each is also an environment variable, such as ALLOCSCOPE_AGENT_CA_FILE."
    )
    for flag, metavar, text in _OPTIONS:
        name = flag.replace(".", "_").replace("-", "_")
        default = os.environ.get(f"ALLOCSCOPE_{name.upper()}", "")
        group.add_argument(f"--{flag}", dest=name, action=Once, metavar=metavar, default=default, help=text)
    parser.add_argument(
        "--consul.port",
        dest="consul_ports",
        action="append",
        metavar="PORT",
        help="count only calls to this port as Consul's, as for 'allocscope run'; repeatable",
    )


class Agent:
    """Reads from an agent. It uses no proxy, so a password goes nowhere else."""

    def __init__(self, url: str, password_file: str = "", files: Certificates | None = None) -> None:
        text = url.strip()
        try:
            address = Address.parse(text if "://" in text else f"http://{text}")
        except ValueError:
            raise UserError("--agent is not an HTTP address", f"write it like {DEFAULT_URL}") from None
        if "://" not in text and ":80" not in text and address.port == 80:
            address = address._replace(port=DEFAULT_PORT)
        if password_file and address.login:
            password = read_secret(password_file, "--agent.password-file")
            address = address._replace(login=f"{address.login.partition(':')[0]}:{password}")
        self.address = address = address._replace(path=address.path.removesuffix("/metrics"))
        names = SettingNames("--agent", "--agent.ca-file", "--agent.cert-file and --agent.key-file")
        self._http = HttpClient(
            f"the agent at {address}",
            address,
            names,
            files or Certificates(),
            {"Accept-Encoding": "gzip"},
            TIMEOUT_SECONDS,
        )

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> "Agent":
        files = Certificates(args.agent_ca_file, cert_file=args.agent_cert_file, key_file=args.agent_key_file)
        return cls(args.agent or DEFAULT_URL, args.agent_password_file, files)

    def scrape(self) -> bytes:
        if (page := self._get("/metrics", MAX_SCRAPE_BYTES)) is None:
            raise UserError(f"{self.address} answered HTTP 404, not metrics", "check --agent")
        return page

    def recent(self, seconds: float) -> list[Sample]:
        """Its latest readings, ending in a fresh one, on our steady clock. 0.1.0 keeps none."""
        readings = list(Segment(self._recent_segment(seconds)))
        shift = time.monotonic() - readings[-1].steady_time if readings else 0
        return [each._replace(steady_time=each.steady_time + shift).sample() for each in readings]

    def archive(self) -> Archive:
        name = self._http.peer
        try:
            index = msgspec.json.decode(self._get("/history", MAX_SEGMENT_BYTES) or b"", type=SegmentList)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise UserError(f"{name} serves no history", "check --agent, or upgrade that agent") from None
        stored = list(filter(None, map(SegmentName.parse, index.segments)))
        recent = list(Segment(self._recent_segment(3600)))
        if not recent:
            raise UserError(f"{name} is of another version than this command", "upgrade the older one")
        present = SegmentName(max(stored).sequence + 1 if stored else 0, int(recent[0].time))

        def fetch(segment: SegmentName) -> bytes:
            return self._get(f"/history/{segment}", MAX_SEGMENT_BYTES) or b""

        # Fetched once, since it grows and the present must follow on from it.
        newest = cache(lambda: fetch(max(stored)) if stored else b"")

        def read(segment: SegmentName) -> bytes:
            if segment != present:
                return newest() if segment == max(stored) else fetch(segment)
            written = Segment(newest(), max(stored).version) if stored else ()
            last = [0.0, *(reading.time for reading in written)][-1]
            return as_segment([each for each in recent if each.time > last])

        problem = index.problem and f"it is not recording: {printable(index.problem)}"
        return Archive(name, [*stored, present], read, recent[-1].time, problem)

    def _recent_segment(self, seconds: float) -> bytes:
        return self._get(f"{RECENT_PATH}?seconds={math.ceil(seconds)}", MAX_SEGMENT_BYTES) or b""

    def _get(self, target: str, limit: int) -> bytes | None:
        """None if there is no such page."""
        try:
            with self._http.request(target) as response:
                if response.status == 401:
                    raise UserError(
                        f"{self._http.peer} refused the login",
                        "put the user in --agent (https://USER@HOST:PORT) and give --agent.password-file",
                    )
                if response.status not in (200, 404):
                    remedy = "raise its rate_limit" if response.status == 429 else "check --agent"
                    raise UserError(f"{self.address} answered HTTP {response.status}, not metrics", remedy)
                return response.read(limit) if response.status == 200 else None
        except NotListening:
            raise NotListening(
                f"no agent listens at {self.address}", "start 'allocscope run' there, or correct --agent"
            ) from None


class Source:
    """Takes samples. The first is taken at once, so that a wrong address fails before any wait."""

    def __init__(
        self, scrape: Callable[[], bytes], name: str, *, local: bool, recorded: Sequence[Sample] = ()
    ) -> None:
        self._scrape = scrape
        self.name = name
        self.local = local
        # What the agent had recorded, if it was asked. It ends in `first`.
        self.recorded = recorded
        self.first = recorded[-1] if recorded else self.sample()

    def sample(self, at: float = 0) -> Sample:
        """Wait until the monotonic clock shows `at`, then scrape."""
        time.sleep(max(0, at - time.monotonic()))
        started = time.time(), time.monotonic()
        sample = parse(self._scrape(), *started)
        if PREFIX + BUILD_INFO.name not in sample.series:
            raise UserError(f"{self.name} is not an allocscope agent", "check --agent")
        return sample

    def recorded_window(self) -> Window | None:
        """None if nothing was recorded. For an agent that has only just started, this waits a few seconds."""
        if not self.recorded:
            return None
        window = reduce(Window.extend, self.recorded[1:], Window(self.recorded[0]))
        if window.seconds < SHORTEST_WINDOW_SECONDS:
            window.extend(self.sample(at=window.first.steady_time + SHORTEST_WINDOW_SECONDS))
        return window


@contextlib.contextmanager
def connect(args: argparse.Namespace, recorded_seconds: float = 0) -> Iterator[Source]:
    """With `recorded_seconds`, it begins with that much of the agent's recent past, if there is any."""
    agent = Agent.from_arguments(args)
    with contextlib.ExitStack() as stack:
        try:
            recorded = agent.recent(recorded_seconds) if recorded_seconds else []
            source = Source(agent.scrape, str(agent.address), local=agent.address.is_local, recorded=recorded)
        except NotListening:
            if args.agent:
                raise
            if os.geteuid():
                raise UserError(
                    f"no agent listens at {DEFAULT_URL}",
                    "start it, name another with --agent, or use sudo to load the probes for this run",
                ) from None
            from allocscope.collector import temporary

            scrape = stack.enter_context(temporary(settings.from_arguments(args)))
            source = Source(scrape, "temporary probes", local=True)
        yield source
