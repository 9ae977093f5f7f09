"""The peers, each started in a lab with its best configuration for the same information."""

import ctypes
import struct
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.lab import hooks, programs
from tests.lab.agent import Allocscope
from tests.lab.service import Service

SCRIPTS = Path(__file__).with_name("peers")
RAW_TRACEPOINT = 17


class Bpftrace(Service):
    def __init__(self, lab):
        script = lab.directory / "peer.bt"
        parts = [path.read_text() for path in sorted(SCRIPTS.glob("*.bt"))]
        script.write_text(
            "\n".join([*parts, 'interval:ms:100 /!@ready/ { @ready = 1; printf("ready\\n"); }'])
        )
        lab.run(
            ["sh", "-c", "test -d /sys/kernel/tracing/events || mount -t tracefs none /sys/kernel/tracing"]
        )
        super().__init__(lab, "bpftrace", [programs.bpftrace(), "-B", "none", script])
        self.start()

    def is_ready(self):
        return "ready\n" in self.log()


class Tcpdump(Service):
    """Headers and request lines only, into a large buffer, and thrown away."""

    def __init__(self, lab):
        options = ["-i", "lo", "-n", "-s", "160", "-B", "16384", "-Z", "root", "-w", "/dev/null"]
        super().__init__(lab, "tcpdump", [programs.tcpdump(), *options, "tcp port 8500"])
        self.start()

    def is_ready(self):
        return "listening on" in self.log()


class ProcessExporter(Service):
    """A group for each executor, and one for each other command name."""

    url = "http://127.0.0.1:9256"

    def __init__(self, lab):
        config = lab.directory / "process-exporter.yaml"
        config.write_text(
            "process_names:\n"
            "  - {name: 'executor {{.Matches.alloc}}', cmdline: ['executor .*/(?P<alloc>[0-9a-f-]{36})/']}\n"
            "  - {name: '{{.Comm}}', cmdline: ['.+']}\n"
        )
        flags = [
            "-threads=false",
            "-gather-smaps=false",
            "-children=false",
            "-web.listen-address=127.0.0.1:9256",
        ]
        super().__init__(
            lab, "process-exporter", [programs.process_exporter(), *flags, f"-config.path={config}"]
        )
        self.start()

    def is_ready(self):
        return self.lab.http(self.url)


class Cadvisor(Service):
    """CPU, throttling and memory alone, gathered once for each scrape. It runs only inside a lab."""

    url = "http://127.0.0.1:8081"

    def __init__(self, lab, period):
        # Nomad leaves this cpuset empty, and cAdvisor then serves no cgroup at all.
        for reserved in lab.inside("/sys/fs/cgroup").glob("cpuset/nomad/reserved/cpuset.cpus"):
            reserved.write_text("0")
        flags = [
            *("-listen_ip=127.0.0.1", "-port=8081", "-logtostderr", "-store_container_labels=false"),
            *(
                f"-housekeeping_interval={period}s",
                "-allow_dynamic_housekeeping=false",
                "-storage_duration=30s",
            ),
            "-disable_metrics=accelerator,cpu_topology,disk,diskIO,memory_numa,network,tcp,udp,percpu,sched,"
            "process,hugetlb,referenced_memory,resctrl",
        ]
        # An empty /run keeps it from the sockets of the machine's container runtimes.
        alone = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs none /run; exec "$@"', "cadvisor"]
        super().__init__(lab, "cadvisor", [*alone, programs.cadvisor(), *flags])
        self.start()

    def is_ready(self):
        return self.lab.http(f"{self.url}/healthz")


@contextmanager
def empty_programs(lab):
    """The least that allocscope can cost: a program that only returns, on each of its tracepoints."""
    agent = next(each for each in reversed(lab.services) if isinstance(each, Allocscope))
    hooks.wait_until_free(agent)
    libbpf = ctypes.CDLL("libbpf.so.1")
    return_one = struct.pack("<2Q", 1 << 32 | 0xB7, 0x95)
    with ExitStack() as stack:

        def hold(descriptor):
            return stack.enter_context(open(descriptor, "rb")).fileno()

        for name in hooks.tracepoints(agent.pid):
            program = libbpf.bpf_prog_load(RAW_TRACEPOINT, None, b"GPL", return_one, ctypes.c_size_t(2), None)
            hold(libbpf.bpf_raw_tracepoint_open(name.encode(), hold(program)))
        yield
