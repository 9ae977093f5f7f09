"""A task that causes a known amount of each kind of load, under any driver, whenever it is told to."""

import os
from pathlib import Path

from tests.lab import jobs
from tests.lab.support import wait_for
from tests.vm.inside import docker
from tests.vm.inside.machine import ADDRESS

REQUEST = "GET /v1/agent/services HTTP/1.1\r\nHost: consul\r\nConnection: close\r\n\r\n"
ROUTE = "/v1/agent/services"
REQUESTS, FSYNCS, FDATASYNCS, SCANS, OPENS = 2, 1, 2, 4, 5
WRITTEN_BYTES = 2**20

# Each step is a process of its own, that has ended before the next scrape. A round counts only if its steps
# succeed. None opens a device: on cgroup v2, Nomad 1.3 can take those away from a running task.
ROUND = " && ".join(
    [
        'cd "$NOMAD_TASK_DIR"',
        *[f"printf {REQUEST!r} | /bin/busybox nc {ADDRESS} 8500 >> replies"] * REQUESTS,
        *[f"/bin/busybox dd if=/bin/busybox of=data bs={WRITTEN_BYTES} count=1 conv=fsync"] * FSYNCS,
        *["/bin/busybox sync -d data"] * FDATASYNCS,
        *["{ /bin/busybox ls /proc; true; }"] * SCANS,
        *["/bin/busybox cat /proc/$$/stat"] * OPENS,
        "printf . >> rounds",
    ]
)
WORKER = f'/bin/busybox mkfifo "$NOMAD_TASK_DIR/next"; while true; do {ROUND}; read line < next; done'

# Kind of task -> its driver, the driver's settings, and the group's.
KINDS = {
    "raw_exec": ("raw_exec", {}, {}),
    "exec": ("exec", {}, {}),
    "docker-host": ("docker", {"network_mode": "host"}, {}),
    "docker-bridge": ("docker", {"network_mode": "bridge"}, {}),
    "docker-cni": ("docker", {}, {"Networks": [{"Mode": "bridge"}]}),
}
# Dots, dashes and a UUID, which must not be taken for the allocation's.
TASK = "main.v2-00000000-1111-2222-3333-444444444444"


def job(job_id, kind, script=WORKER, type="service", **task_options):
    driver, config, group = KINDS[kind]
    if driver == "docker":
        config = {"image": docker.IMAGE, **config}
    task = jobs.task(TASK, ["/bin/busybox", "sh", "-c", script], driver, config=config, **task_options)
    return jobs.job(job_id, task, type=type, group=group)


def expected(rounds, reply_bytes):
    return {
        "consul_requests_total": REQUESTS * rounds,
        "consul_connections_opened_total": REQUESTS * rounds,
        "consul_request_bytes_total": len(REQUEST) * REQUESTS * rounds,
        "consul_response_bytes_total": reply_bytes,
        "fsyncs_total": (FSYNCS + FDATASYNCS) * rounds,
        "proc_scans_total": SCANS * rounds,
        "proc_opens_total": OPENS * rounds,
    }


def counted(scrape, **labels):
    return {name: scrape.sum(name, **labels) for name in expected(0, 0)}


def difference(after, before):
    return {name: after[name] - before[name] for name in after}


class Worker:
    """The running task of a submitted job. It does its first round as it starts."""

    def __init__(self, cluster, job):
        self.job = job
        (self.alloc_id,) = cluster.wait(job)
        self.owner = {"role": "task", "alloc_id": self.alloc_id, "task": TASK}
        self.container = f"{TASK}-{self.alloc_id}"
        self.directory = Path(cluster.alloc_dir, self.alloc_id, TASK, "local")
        wait_for(self.rounds, f"the first round of {job['ID']}")

    def rounds(self):
        return (self.directory / "rounds").stat().st_size

    def truth(self):
        """All that it has done, by its own records."""
        return expected(self.rounds(), (self.directory / "replies").stat().st_size)

    def work(self):
        before = self.rounds()
        # Without O_NONBLOCK this would wait for ever for a task that has died.
        flags = os.O_WRONLY | os.O_NONBLOCK
        fifo = wait_for(lambda: os.open(self.directory / "next", flags), f"{self.job['ID']} to listen", 5)
        os.close(fifo)
        wait_for(lambda: self.rounds() > before, f"another round of {self.job['ID']}")
