"""Finds Consul, and keeps the packet programs on the fewest cgroups from which all calls to it are seen."""

import contextlib
import errno
import logging
import os
import select
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from allocscope.attribution.ledger import Ledger
from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.descriptors import pidfd_open
from allocscope.kernel.layouts import U32, integers
from allocscope.kernel.layouts import consul as layouts
from allocscope.kernel.layouts.consul import Destination, Endpoint, Listener
from allocscope.kernel.libbpf import BpfError
from allocscope.model.text import printable
from allocscope.nomad.binary import Binaries
from allocscope.nomad.config_files import flag_values
from allocscope.nomad.consul_config import remote_consul_ports
from allocscope.nomad.processes import ProcFs, read_regular_file

log = logging.getLogger(__name__)

USUAL_PORTS = (8500, 8501)
# Server RPC, gossip, gRPC and DNS.
_OTHER_PORTS = (8300, 8301, 8302, 8502, 8503, 8600)
# Other programs pay for a Consul on another host until nobody has called it for this long.
REMOTE_IDLE_NANOSECONDS = 3600 * 10**9
_STARTUP_SECONDS = 30
# Nothing announces that the root is no longer needed. That is likeliest soon after it became so.
_LONGEST_PAUSE_SECONDS = 60
_PACKET_PROGRAMS = ("watch_arrivals", "watch_departures")
_ONLY = U32.pack(0)


class _Process(NamedTuple):
    vantage: int
    cgroup: Path | None


class Placement(NamedTuple):
    """Where Consul is watched, for `check`."""

    # The ports on which a Consul of this host listens, and whether each has shown itself to be the API.
    ports: dict[int, bool]
    consul_pids: list[int]
    cgroups: list[Path]
    # Why the programs are on the root although no Consul is.
    root_reason: str
    # Addresses that are called on one of Consul's usual ports, and have not shown themselves to be Consul.
    doubtful: list[str]


def _named(key: bytes) -> str:
    endpoint = Endpoint(*layouts.ENDPOINT.unpack(key))
    address = layouts.address_text(endpoint.address)
    return f"[{address}]:{endpoint.port}" if ":" in address else f"{address}:{endpoint.port}"


class ConsulWatch:
    def __init__(self, probe: BpfObject, root: Path, ledger: Ledger, given_ports: Collection[int]) -> None:
        self._probe = probe
        self._root = root
        self._ledger = ledger
        self._given_ports = given_ports
        self._procfs = ProcFs()
        self._binaries = Binaries(self._procfs)
        self._processes: dict[int, _Process] = {}
        # For each Nomad agent, the ports at which it is told to find a Consul on another host.
        self._nomads: dict[int, set[int]] = {}
        # Of both, by pidfd.
        self._pids: dict[int, int] = {}
        # By the cgroup's id: systemd makes a new cgroup of the same name at each restart.
        self._attached: dict[int, Path] = {}
        self._relayed: set[bytes] = set()
        self._root_reason = ""
        # The Consuls that have not listened on any port so far, each with the time by which it should have.
        self._silent: dict[int, float] = {}
        self.listeners: dict[bytes, Listener] = {}
        self.destinations: dict[bytes, Destination] = {}
        # The destinations to which a connection was open at the last reading.
        self.in_use: Collection[bytes] = ()
        self.is_at_root = False
        self._news_at = self._review_at = 0.0
        self._take_news = probe.ring("news")
        # The news, and each pidfd.
        self._events = select.poll()
        self._events.register(probe.map("news").fd, select.POLLIN)
        self._list_listening = probe.iterator("adopt_listeners")
        self._adoptions = [probe.iterator("adopt_accepted"), probe.iterator("adopt_callers")]

    def start(self) -> None:
        self._set_port_flags(_OTHER_PORTS, layouts.NOT_API)
        self._set_port_flags(self._given_ports or USUAL_PORTS, layouts.WATCHED)
        self._probe.attach("watch_releases", "watch_sockets", "watch_starts")
        for pid in self._listening_pids():
            self._inspect(pid)
        self._adopt()
        self._silent = dict.fromkeys(self._silent, 0)

    def close(self) -> None:
        for pidfd in self._pids:
            os.close(pidfd)

    @property
    def consul_pids(self) -> list[int]:
        return [pid for pid, process in self._processes.items() if process.vantage != layouts.AS_RELAY]

    @property
    def sees_consuls_side(self) -> bool:
        return any(listener.vantage == layouts.IN_ITS_CGROUP for listener in self.listeners.values())

    @property
    def sees_remote_consul(self) -> bool:
        return any(each.is_api and not each.is_local for each in self.destinations.values())

    @property
    def is_blind(self) -> bool:
        """Whether Consul runs here but serves its API in some other way than over TCP."""
        overdue = any(deadline <= self._ledger.clock() for deadline in self._silent.values())
        return overdue and not (self.listeners or self._root_reason)

    def keep_up(self) -> None:
        """Costs one system call while nothing happens."""
        if not (ready := dict(self._events.poll(0))):
            if self._root_reason and time.monotonic() >= self._review_at:
                self.review()
            return
        self._news_at = time.monotonic()
        news = set(integers(b"".join(self._take_news()), U32))
        ended = ready.keys() & self._pids.keys()
        for pidfd in ended:
            self._forget(pidfd)
        known = len(self._pids)
        found = [pid for pid in news if pid and self._inspect(pid)]
        if 0 in news or ended or len(self._pids) > known:
            self.review()
        if found and 0 in self._listening_pids():
            # It began to listen before the kernel knew it for Consul.
            self._ledger.drop("consul_packets")
            self._adopt()
        elif 0 in news and self._find_relays():
            self._adopt()

    def review(self) -> None:
        """Read where Consul listens and is called, and move the programs to match."""
        listeners, destinations = self._probe.map("listeners"), self._probe.map("destinations")
        self.listeners = {key: Listener(*members) for key, members in listeners.items(layouts.LISTENER)}
        self.destinations = {
            key: Destination(*members) for key, members in destinations.items(layouts.DESTINATION)
        }
        silent = self._processes.keys() - {each.pid for each in self.listeners.values()}
        self._silent = {pid: deadline for pid, deadline in self._silent.items() if pid in silent}
        self._root_reason = self._reason_for_root()
        wanted = self._cgroups()
        if self._root_reason or self._root in wanted.values():
            wanted = {self._root.stat().st_ino: self._root}
        # Both places may be watched for a moment, since no byte counts twice.
        for cgroup_id in wanted.keys() - self._attached.keys():
            self._attach(cgroup_id, wanted[cgroup_id])
        for cgroup_id in self._attached.keys() - wanted.keys():
            self._probe.detach(f"cgroup {cgroup_id}")
            del self._attached[cgroup_id]
        self.is_at_root, now = self._root in wanted.values(), time.monotonic()
        self._review_at = now + min(now - self._news_at, _LONGEST_PAUSE_SECONDS)
        switches = self._probe.map("switches")
        switches.put(U32.pack(layouts.CONSUL_HERE), U32.pack(bool(self._processes)))
        switches.put(U32.pack(layouts.AT_ROOT), U32.pack(self.is_at_root))

    def placement(self) -> Placement:
        ports: dict[int, bool] = {}
        for key, listener in self.listeners.items():
            port = Endpoint(*layouts.ENDPOINT.unpack(key)).port
            ports[port] = ports.get(port, False) or listener.is_api
        return Placement(
            ports,
            self.consul_pids,
            sorted(self._attached.values()),
            self._root_reason,
            sorted(
                _named(key) for key, each in self.destinations.items() if not (each.is_api or each.is_local)
            ),
        )

    def _attach(self, cgroup_id: int, path: Path) -> None:
        try:
            for program in _PACKET_PROGRAMS:
                self._probe.attach_to_cgroup(program, path, f"cgroup {cgroup_id}")
        except (BpfError, OSError) as error:
            self._probe.detach(f"cgroup {cgroup_id}")
            # It may have been removed a moment ago.
            if error.errno != errno.ENOENT:
                raise
        else:
            self._attached[cgroup_id] = path
            log.info("watching for Consul's packets in %s", printable(str(path)))

    def _reason_for_root(self) -> str:
        if any(process.vantage == layouts.AT_CALLERS for process in self._processes.values()):
            return "Consul's cgroup is outside this cgroup namespace"
        oldest = time.monotonic_ns() - REMOTE_IDLE_NANOSECONDS
        for key, each in self.destinations.items():
            on_trial = each.last_used > oldest and each.strange_requests < layouts.MAX_STRANGE_REQUESTS
            in_use = each.is_api and (each.last_used > oldest or key in self.in_use)
            if (on_trial or in_use) and not each.is_local:
                return f"{_named(key)} is called, and is not a Consul on this host"
        # With these the first request is seen too.
        ports = {Endpoint(*layouts.ENDPOINT.unpack(key)).port for key in self.listeners}
        if self._given_ports and ports.isdisjoint(self._given_ports):
            return "no Consul on this host listens on the ports of --consul.port"
        if not self._processes and any(self._nomads.values()):
            return "Nomad is configured with a Consul that is not on this host"
        return ""

    def _cgroups(self) -> dict[int, Path]:
        """A listener's packets go by the cgroup in which it was made, even if its process has been moved."""
        cgroups = {}
        for pid, process in self._processes.items():
            if process.cgroup is None:
                continue
            ids = {each.cgroup for each in self.listeners.values() if each.pid == pid and each.cgroup}
            with contextlib.suppress(FileNotFoundError):
                for cgroup_id in ids or [process.cgroup.stat().st_ino]:
                    cgroups[cgroup_id] = self._path_of(cgroup_id, process.cgroup)
        return cgroups

    def _path_of(self, cgroup_id: int, likely: Path) -> Path:
        if cgroup_id in self._attached:
            return self._attached[cgroup_id]
        for directories in [likely], (Path(directory) for directory, _, _ in os.walk(self._root)):
            for directory in directories:
                with contextlib.suppress(FileNotFoundError):
                    if directory.stat().st_ino == cgroup_id:
                        return directory
        return self._root

    def _inspect(self, pid: int) -> bool:
        """Returns whether it is a Consul that was not known."""
        if pid in self._pids.values() or self._procfs.arguments(pid)[:1] != ["agent"]:
            return False
        program = self._binaries.program(pid, "")
        with contextlib.suppress(ProcessLookupError):
            if program == "nomad":
                ports = set() if self._given_ports else remote_consul_ports(self._procfs, pid)
                self._await_end(pid)
                self._nomads[pid] = ports
                self._set_port_flags(ports, layouts.WATCHED)
            elif program == "consul":
                return self._follow(pid, layouts.IN_ITS_CGROUP)
        return False

    def _follow(self, pid: int, vantage: int) -> bool:
        memberships = self._text(pid, "cgroup").splitlines()
        path = next((line.removeprefix("0::/") for line in memberships if line.startswith("0::/")), "")
        cgroup = None if path.startswith("..") else self._root / path
        process = _Process(vantage if cgroup else layouts.AT_CALLERS, cgroup)
        self._await_end(pid)
        if not self._probe.map("consuls").put(U32.pack(pid), U32.pack(process.vantage)):
            self._ledger.drop("consul_packets")
            return False
        self._processes[pid] = process
        self._silent[pid] = self._ledger.clock() + _STARTUP_SECONDS
        return True

    def _await_end(self, pid: int) -> None:
        self._pids[pidfd := pidfd_open(pid)] = pid
        self._events.register(pidfd, select.POLLIN)

    def _forget(self, pidfd: int) -> None:
        self._events.unregister(pidfd)
        os.close(pidfd)
        pid = self._pids.pop(pidfd)
        self._processes.pop(pid, None)
        self._nomads.pop(pid, None)
        self._probe.map("consuls").delete(U32.pack(pid))

    def _find_relays(self) -> bool:
        """Docker passes calls from this host's loopback to a published port through a proxy of its own."""
        own_network = os.stat("/proc/self/ns/net").st_ino
        inside = {
            key: (listener.pid, endpoint.port)
            for key, listener in self.listeners.items()
            if (endpoint := Endpoint(*layouts.ENDPOINT.unpack(key))).network != own_network
        }
        new, self._relayed = [inside[key] for key in inside.keys() - self._relayed], set(inside)
        found = False
        for pid in self._listening_pids() - self._processes.keys() if new else ():
            arguments = self._procfs.arguments(pid)
            address, port = (
                "".join(flag_values(arguments, [f"container-{part}"])) for part in ("ip", "port")
            )
            if any(
                port == str(listening) and f"|-- {address}\n" in self._text(consul, "net/fib_trie")
                for consul, listening in new
            ):
                with contextlib.suppress(ProcessLookupError):
                    found |= self._follow(pid, layouts.AS_RELAY)
        return found

    def _adopt(self) -> None:
        self._list_listening()
        self.review()
        if self._find_relays():
            self._list_listening()
            self.review()
        # Twice, since a busy socket's counters can move while they are read.
        for adoption in self._adoptions * 2:
            adoption()
        self._probe.map("older_ends").dump(empty=True)
        self.review()

    def _listening_pids(self) -> set[int]:
        """Registers the listeners of the known processes; see adopt_listeners in bpf/older_sockets.h."""
        return set(integers(self._list_listening(), U32))

    def _text(self, pid: int, name: str) -> str:
        return os.fsdecode(read_regular_file(f"{self._procfs.root}/{pid}/{name}", 1 << 16))

    def _set_port_flags(self, ports: Iterable[int], flag: int) -> None:
        table = self._probe.map("consul_ports")
        flags = bytearray(before := table.get(_ONLY) or b"")
        for port in ports:
            flags[port] = flags[port] & ~layouts.NOT_API | flag
        if flags != before:
            table.put(_ONLY, bytes(flags))
