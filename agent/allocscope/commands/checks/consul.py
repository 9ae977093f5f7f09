"""Where Consul's packets are watched, and who pays for it. Nothing is sent to find out what a port speaks."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from allocscope.commands.checks.kernel import Trial
from allocscope.commands.checks.result import Result, needs_probes, switched_off
from allocscope.kernel import host
from allocscope.model.units import count
from allocscope.settings import Settings
from allocscope.signals.consul_watch import USUAL_PORTS, Placement

_PORTS, _COST = "Consul ports", "Consul's cgroup"
_EVERYONE_PAYS = "every packet on this host pays a fraction of a microsecond"


def check(settings: Settings, trial: Trial) -> Iterator[Result]:
    if "consul" not in settings.collectors:
        yield switched_off(_PORTS, "consul")
    elif trial.consul is None:
        yield needs_probes(_PORTS)
    else:
        yield _ports(trial.consul, settings.consul_ports)
        yield _cost(trial.consul)


def _ports(placement: Placement, given: tuple[int, ...]) -> Result:
    if placement.doubtful:
        return Result(
            _PORTS,
            "ok",
            f"calls to {', '.join(placement.doubtful[:3])} count once it shows itself to be Consul;"
            " --consul.port makes them count at once",
        )
    if not placement.consul_pids:
        ports = _listed(given or USUAL_PORTS)
        return Result(
            _PORTS, "ok", f"no Consul runs here; calls to one on {ports} of another host are counted"
        )
    if not placement.ports:
        return Result(
            _PORTS, "warning", "Consul has no HTTP port here", "calls over a unix socket are not seen"
        )
    if given and placement.ports.keys().isdisjoint(given):
        return Result(
            _PORTS,
            "warning",
            f"Consul listens on {_listed(placement.ports)}, which --consul.port leaves out",
            "remove that setting, and its ports are found by themselves",
        )
    watched = placement.ports.keys() & given if given else placement.ports
    return Result(_PORTS, "ok", f"Consul listens on {_listed(watched)}, which we watch")


def _cost(placement: Placement) -> Result:
    if placement.root_reason:
        return Result(_COST, "ok", f"{placement.root_reason}, so {_EVERYONE_PAYS}")
    if not placement.cgroups:
        return Result(_COST, "ok", "none, so no packet is looked at")
    root = host.cgroup2_root()
    advice = "a service of its own for Consul would spare them"
    if root in placement.cgroups:
        return Result(_COST, "ok", f"Consul is in the root cgroup, so {_EVERYONE_PAYS}; {advice}")
    names = ", ".join(f"/{cgroup.relative_to(root)}" for cgroup in placement.cgroups)
    if others := _members(placement.cgroups) - set(placement.consul_pids):
        sharing = count(len(others), "other process", "other processes")
        return Result(_COST, "ok", f"{names} also holds {sharing}, whose packets pay too; {advice}")
    return Result(_COST, "ok", f"{names}, so no other program's packets pay")


def _members(cgroups: Iterable[Path]) -> set[int]:
    pids: set[int] = set()
    for cgroup in cgroups:
        with contextlib.suppress(OSError):
            for listing in cgroup.rglob("cgroup.procs"):
                pids.update(map(int, listing.read_text().split()))
    return pids


def _listed(ports: Iterable[int]) -> str:
    return ", ".join(map(str, sorted(ports)))
