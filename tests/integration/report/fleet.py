"""A stand-in for the Nomad of a fleet with a past, which no real one can be given, and a real Prometheus."""

from datetime import UTC, datetime

from tests.integration.report.history import DAY, END, History, alloc_id
from tests.integration.report.world import key_of, run_report
from tests.lab.prometheus import Prometheus
from tests.unit.report.support import Reply, Server

CLOCK = 2000
NODE = {
    "ID": "node-id",
    "Name": "node-1.example",
    "Attributes": {"nomad.version": "1.11.3", "cpu.totalcompute": "8000", "cpu.numcores": "4"},
}


def task(name="main", cpu=1000, memory=1024, driver="docker", **fields):
    return {"Name": name, "Driver": driver, "Resources": {"CPU": cpu, "MemoryMB": memory}, **fields}


def _time(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat() if seconds else "0001-01-01T00:00:00Z"


class Fleet:
    def __init__(self, lab):
        self.lab = lab
        self.history = History()
        self.scheduler = {"MemoryOversubscriptionEnabled": False}
        self.replies = {
            "/v1/jobs": [],
            "/v1/allocations": [],
            "/v1/nodes": [NODE],
            "/v1/node/node-id": NODE,
            "/v1/operator/scheduler/configuration": {"SchedulerConfig": self.scheduler},
        }

    def job(self, name, *tasks, count=1, type="service", **fields):
        summary = {"Summary": {"group": {}}}
        self.replies["/v1/jobs"].append({"ID": name, "Name": name, "Type": type, "JobSummary": summary})
        group = {"Name": "group", "Count": count, "Tasks": tasks or [task()]}
        self.replies[f"/v1/job/{name}"] = {"TaskGroups": [group], **fields}
        return key_of(name)

    def remember(self, key, alloc, start=END - 30 * DAY, end=0, events=()):
        """An allocation that Nomad has not collected yet."""
        state = {"StartedAt": _time(start), "FinishedAt": _time(end), "Events": list(events)}
        self.replies["/v1/allocations"].append(
            {
                "ID": alloc_id(key, alloc),
                "JobID": key[1],
                "TaskGroup": "group",
                "NodeID": NODE["ID"],
                "ClientStatus": "complete" if end else "running",
                "TaskStates": {"main": state},
            }
        )

    def start(self):
        with self.lab.network():
            self.nomad = Server(lambda request: Reply(body=self.replies[request.path]))
        self.lab.on_close(self.nomad.__exit__)
        self.prometheus = Prometheus(
            self.lab, backfill=self.history.write(self.lab.directory / "history.txt")
        )
        return self

    def report(self, *flags, status=0):
        return run_report(self.lab, self.nomad.url, self.prometheus.url, flags, status=status)
