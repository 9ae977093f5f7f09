"""Where samples come from: a running agent, or probes loaded for the occasion."""

import argparse
import base64
import contextlib
import gzip
import http.client
import os
import ssl
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from allocscope import settings
from allocscope.errors import UserError
from allocscope.model.metrics import BUILD_INFO, PREFIX
from allocscope.model.sample import Sample, parse
from allocscope.model.text import printable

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
        default = os.environ.get(f"ALLOCSCOPE_{name.upper()}") or None
        group.add_argument(f"--{flag}", dest=name, metavar=metavar, default=default, help=text)
    parser.add_argument(
        "--consul.port",
        dest="consul_ports",
        action="append",
        metavar="PORT",
        help="a Consul HTTP port, as for 'allocscope run'; repeatable (default: 8500 and 8501)",
    )


class NotListening(UserError):
    """Nothing accepts connections at the agent's address."""


class Agent:
    """Reads /metrics. It follows no redirect and uses no proxy, so a password goes nowhere else."""

    def __init__(self, args: argparse.Namespace) -> None:
        text = (args.agent or DEFAULT_URL).strip()
        try:
            url = urlsplit(text if "://" in text else f"http://{text}")
            self._port = url.port or (None if "://" in text else DEFAULT_PORT)
            if (
                url.scheme not in ("http", "https")
                or not url.hostname
                or " " in text
                or not text.isprintable()
            ):
                raise ValueError
        except ValueError:
            # The text is not repeated, because it can hold a password.
            raise UserError("--agent is not an HTTP address", f"write it like {DEFAULT_URL}") from None
        self.host = url.hostname
        self.address = printable(f"{url.scheme}://{url.netloc.rpartition('@')[2]}")
        self._path = url.path.rstrip("/").removesuffix("/metrics") + "/metrics"
        self._tls = _tls_context(args) if url.scheme == "https" else None
        self._headers = {"Accept-Encoding": "gzip"}
        if url.username:
            password = _read_password(args.agent_password_file) or unquote(url.password or "")
            login = base64.b64encode(f"{unquote(url.username)}:{password}".encode())
            self._headers["Authorization"] = f"Basic {login.decode()}"

    def scrape(self) -> bytes:
        try:
            return self._get()
        except ConnectionRefusedError:
            raise NotListening(
                f"no agent listens at {self.address}", "start 'allocscope run' there, or correct --agent"
            ) from None
        except ssl.SSLCertVerificationError as error:
            problem = f"has a certificate that is not trusted ({error.verify_message}); see --agent.ca-file"
        except ssl.SSLError as error:
            problem = f"refused TLS ({error.reason}); check that it serves https, and see --agent.cert-file"
        except TimeoutError:
            problem = f"did not answer within {TIMEOUT_SECONDS} s"
        except (ConnectionError, http.client.HTTPException, EOFError, zlib.error):
            hint = "wants --agent.cert-file" if self._tls else "wants an https:// address"
            problem = f"broke off its answer; it has stopped, or {hint}"
        except (OSError, UnicodeError) as error:
            problem = f"cannot be reached: {getattr(error, 'strerror', None) or error}"
        raise UserError(f"the agent at {self.address} {problem}")

    def _get(self) -> bytes:
        if self._tls:
            connection: http.client.HTTPConnection = http.client.HTTPSConnection(
                self.host, self._port or 443, timeout=TIMEOUT_SECONDS, context=self._tls
            )
        else:
            connection = http.client.HTTPConnection(self.host, self._port or 80, timeout=TIMEOUT_SECONDS)
        with contextlib.closing(connection):
            connection.request("GET", self._path, headers=self._headers)
            response = connection.getresponse()
            if response.status == 401:
                raise UserError(
                    f"the agent at {self.address} refused the login",
                    "put the user in --agent (https://USER@HOST:PORT) and give --agent.password-file",
                )
            if response.status != 200:
                raise UserError(
                    f"{self.address} answered HTTP {response.status}, not metrics", "check --agent"
                )
            zipped = response.getheader("Content-Encoding") == "gzip"
            body = (gzip.GzipFile(fileobj=response) if zipped else response).read(MAX_SCRAPE_BYTES + 1)
            if len(body) > MAX_SCRAPE_BYTES:
                raise UserError(f"{self.address} sent over {MAX_SCRAPE_BYTES >> 20} MiB", "check --agent")
            if response.length:
                raise http.client.IncompleteRead(b"")
            return body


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
    agent = Agent(args)
    with contextlib.ExitStack() as stack:
        try:
            source = Source(
                agent.scrape, agent.address, local=agent.host in ("127.0.0.1", "::1", "localhost")
            )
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


def _tls_context(args: argparse.Namespace) -> ssl.SSLContext:
    flag = "--agent.ca-file"
    try:
        context = ssl.create_default_context(cafile=args.agent_ca_file)
        flag = "--agent.cert-file and --agent.key-file"
        if args.agent_cert_file:
            context.load_cert_chain(args.agent_cert_file, args.agent_key_file)
    except OSError as error:
        reason = "not valid PEM, or not a pair" if isinstance(error, ssl.SSLError) else error.strerror
        raise UserError(f"cannot load {flag}: {reason}") from None
    return context


def _read_password(path: str | None) -> str:
    try:
        return Path(path).read_text("utf-8-sig").rstrip("\n") if path else ""
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise UserError(f"cannot read --agent.password-file: {reason}") from None
