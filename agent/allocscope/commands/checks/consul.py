"""Whether Consul listens on a port that we do not watch. Nothing is sent to find out what a port speaks."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from allocscope.commands.checks.kernel import Trial
from allocscope.commands.checks.result import Result, needs_probes, switched_off
from allocscope.settings import Settings

_NAME = "Consul ports"
# Server RPC, gRPC and gRPC over TLS.
_NOT_HTTP = {8300, 8502, 8503}


def check(settings: Settings, trial: Trial) -> Iterator[Result]:
    watched = set(settings.consul_ports)
    if "consul" not in settings.collectors:
        yield switched_off(_NAME, "consul")
    elif trial.sample is None:
        yield needs_probes(_NAME)
    elif not trial.consul_pids:
        yield Result(_NAME, "ok", f"no Consul runs here; calls to {_listed(watched)} on any host are counted")
    else:
        yield _judge(trial.consul_pids, watched)


def _judge(pids: list[int], watched: set[int]) -> Result:
    from allocscope.nomad.consul_sockets import listening_ports

    try:
        listening = listening_ports(pids)
    except OSError as error:
        return Result(_NAME, "skipped", f"cannot list sockets: {error.strerror}")
    if not listening:
        return Result(_NAME, "skipped", "Consul listens on no port in this network namespace")
    # DNS and gossip use the same port for UDP, wherever they have been moved to.
    if unwatched := listening - watched - _NOT_HTTP - _udp_ports():
        flags = ",".join(map(str, sorted(watched | unwatched)))
        return Result(
            _NAME,
            "warning",
            f"Consul listens on {_listed(unwatched)}, which we do not watch",
            f"if it serves HTTP or HTTPS there, set --consul.port={flags}",
        )
    if not listening & watched:
        return Result(
            _NAME, "warning", "Consul has no HTTP port here", "calls over a unix socket are not seen"
        )
    return Result(_NAME, "ok", f"Consul listens on {_listed(listening & watched)}, which we watch")


def _udp_ports() -> set[int]:
    ports: set[int] = set()
    for table in ("udp", "udp6"):
        with contextlib.suppress(FileNotFoundError):
            rows = Path("/proc/net", table).read_text().splitlines()[1:]
            ports.update(int(row.split()[1].rpartition(":")[2], 16) for row in rows)
    return ports


def _listed(ports: Iterable[int]) -> str:
    return ", ".join(map(str, sorted(ports)))
