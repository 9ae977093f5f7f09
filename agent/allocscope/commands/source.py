"""Where samples come from: a running agent, or probes loaded for the occasion."""

import argparse
import contextlib
import os
import time
from collections.abc import Callable, Iterator

from allocscope import settings
from allocscope.commands.flags import Once
from allocscope.errors import UserError
from allocscope.model.metrics import BUILD_INFO, PREFIX
from allocscope.model.sample import Sample, parse
from allocscope.net.address import Address
from allocscope.net.client import HttpClient, NotListening
from allocscope.net.credentials import Certificates, SettingNames, read_secret

DEFAULT_PORT = 14646
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}"
TIMEOUT_SECONDS = 10
# The agent's bounds on series keep its largest scrape under 40 MB.
MAX_SCRAPE_BYTES = 128 * 2**20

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
        help="a Consul HTTP port, as for 'allocscope run'; repeatable (default: 8500 and 8501)",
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
        try:
            with self._http.request("/metrics") as response:
                if response.status == 401:
                    raise UserError(
                        f"{self._http.peer} refused the login",
                        "put the user in --agent (https://USER@HOST:PORT) and give --agent.password-file",
                    )
                if response.status != 200:
                    raise UserError(
                        f"{self.address} answered HTTP {response.status}, not metrics", "check --agent"
                    )
                return response.read(MAX_SCRAPE_BYTES)
        except NotListening:
            raise NotListening(
                f"no agent listens at {self.address}", "start 'allocscope run' there, or correct --agent"
            ) from None


class Source:
    """Takes samples. The first is taken at once, so that a wrong address fails before any wait."""

    def __init__(self, scrape: Callable[[], bytes], name: str, *, local: bool) -> None:
        self._scrape = scrape
        self.name = name
        self.local = local
        self.first = self.sample()

    def sample(self, at: float = 0) -> Sample:
        """Wait until the monotonic clock shows `at`, then scrape."""
        time.sleep(max(0, at - time.monotonic()))
        started = time.time(), time.monotonic()
        sample = parse(self._scrape(), *started)
        if PREFIX + BUILD_INFO.name not in sample.series:
            raise UserError(f"{self.name} is not an allocscope agent", "check --agent")
        return sample


@contextlib.contextmanager
def connect(args: argparse.Namespace) -> Iterator[Source]:
    agent = Agent.from_arguments(args)
    with contextlib.ExitStack() as stack:
        try:
            source = Source(agent.scrape, str(agent.address), local=agent.address.is_local)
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
