"""What really happened, learnt without allocscope: from /proc, strace, state.db's header and the callers."""

import re
import struct
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.lab import programs
from tests.lab.support import wait_for


def status(pid):
    """/proc/PID/status, each field's first word."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {words[0].rstrip(":"): words[1] for words in map(str.split, lines) if len(words) > 1}


def threads(pid):
    return {int(entry.name) for entry in Path(f"/proc/{pid}/task").iterdir()}


def helper_pids(lab, role, alloc_id):
    """The lab's `nomad executor` or `nomad logmon` processes that hold a file of this allocation open."""
    found = set()
    for pid in lab.pids():
        with suppress(OSError):
            if Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[1:2] != [role.encode()]:
                continue
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    if f"/{alloc_id}/" in str(descriptor.readlink()):
                        found.add(pid)
    return found


def assert_processes_named(agent, cluster, *puppets):
    """process_info has the PIDs of the Nomad agents, and of each puppet, its executor and its logmon."""

    def check(scrape):
        assert scrape.pids(role="agent") >= {cluster.client.pid, cluster.server.pid}
        for puppet in puppets:
            owner = {"alloc_id": puppet.alloc_id, "task": puppet.labels["task"]}
            assert scrape.pids(role="task", **owner) == {puppet.pid}
            for role in ("executor", "logmon"):
                [pid] = helper_pids(cluster.lab, role, puppet.alloc_id)
                assert scrape.pids(role=role, **owner) == {pid}

    return agent.eventually(check)


def assert_all_signals_counted(agent, puppet):
    """Make the puppet call Consul, sync and scan, and see each counter rise by exactly that."""
    before = agent.scrape()
    puppet.connect(name="signals")
    replies = puppet.request(name="signals", path="/v1/status/leader", times=3)
    puppet.disconnect(name="signals")
    puppet.sync(path=f"synced-{puppet.pid}", fsyncs=1, fdatasyncs=1)
    puppet.list_directory(times=4)
    rises = {
        "consul_requests_total": 3,
        "consul_request_bytes_total": sum(reply["sent"] for reply in replies),
        "consul_response_bytes_total": sum(reply["received"] for reply in replies),
        "fsyncs_total": 2,
        "proc_scans_total": 4,
    }
    for name, rise in rises.items():
        agent.expect(before.sum(name, **puppet.labels) + rise, name, **puppet.labels)


def commits(state_db):
    """Since the file was made: bbolt starts at transaction 1."""
    with open(state_db, "rb") as file:
        first = file.read(4096)
        [page_size] = struct.unpack_from("I", first, 24)
        file.seek(page_size)
        return max(struct.unpack_from("Q", meta, 64)[0] for meta in (first, file.read(4096))) - 1


def wait_until_idle(state_db):
    """Until Nomad has not committed for two seconds."""

    def is_idle():
        before = commits(state_db)
        time.sleep(2)
        return commits(state_db) == before

    wait_for(is_idle, "a pause in Nomad's commits")


class ConsulTally:
    """A puppet's own count of its requests and bytes, in the terms of the metrics."""

    def __init__(self, puppet):
        self.puppet = puppet
        self.requests, self.sent, self.received = Counter(), Counter(), Counter()

    def request(self, route, path=None, method="GET", **options):
        replies = self.puppet.request(path=path or route, method=method, **options)
        for reply in replies:
            self.add(route, reply, method)
        return replies[-1]

    def add(self, route, reply, method="GET"):
        if "code" in reply:
            self.requests[method, route, str(reply["code"])] += 1
        self.sent[route] += reply["sent"]
        self.received[route] += reply["received"]

    def assert_matches(self, agent):
        labels = self.puppet.labels
        agent.expect(dict(self.requests), "consul_requests_total", "method", "route", "code", **labels)
        agent.expect(dict(+self.sent), "consul_request_bytes_total", "route", **labels)
        return agent.expect(dict(+self.received), "consul_response_bytes_total", "route", **labels)


class Strace:
    """`binary` runs Nomad under strace, which follows it and all its descendants from their first call."""

    def __init__(self, lab, version, calls):
        self._directory = lab.make_directory("strace")
        self._directory.chmod(0o777)
        options = (
            f"-D -ff -qq -y -s0 --seccomp-bpf -e signal=none -e trace={calls} -o {self._directory}/thread"
        )
        command = f'exec {programs.system("strace")} {options} {programs.nomad(version)} "$@"'
        self.binary = lab.make_script("traced-nomad", command)

    def find(self, pattern, only_threads=None):
        """re.findall over the lines so far."""
        files = self._directory.iterdir()
        chosen = [file for file in files if only_threads is None or int(file.suffix[1:]) in only_threads]
        return [match for file in chosen for match in re.findall(pattern, file.read_text(), re.MULTILINE)]
