"""A made-up host with the real recorder, on a clock that the test moves."""

from collections import deque
from contextlib import contextmanager

from allocscope.exporter.history_pages import HistoryPages
from allocscope.exporter.server import Server
from allocscope.findings.tuning import Tuning
from allocscope.findings.watch import Watch
from allocscope.history.archive import Archive
from allocscope.history.recorder import Recorder
from allocscope.model.owner import Owner
from tests.lab.synthetic import Host

# 2023-11-15 00:00:00 UTC
MIDNIGHT = 1_700_006_400


class Recording:
    """`host` is one of tests.lab.synthetic. Its `clock` is the steady one."""

    def __init__(self, host, directory, cap=256 * 10**6, start=MIDNIGHT, judging=False):
        self.host, self.directory = host, directory
        self.wall_offset = start - host.clock
        host.started_at = start - 0.5
        self.recorder = Recorder(host.ledger, directory, cap, lambda: self.now)
        self.watch = judging and Watch(Tuning({}, frozenset()), "6.1.0", host.clock)
        self.pages = deque(maxlen=10)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.recorder.close()

    @property
    def now(self):
        return self.host.clock + self.wall_offset

    def read(self, wanted=False):
        for metric, rows in self.watch.rows().items() if self.watch else ():
            self.host.ledger.replace(metric, rows)
        self.pages.append(self.host.scrape())
        return self.recorder.note(lambda: {"process_start_time_seconds": self.host.started_at}, wanted=wanted)

    def run(self, readings, load=lambda: None, wait=True):
        """Each is followed by 10 s of `load`."""
        for _ in range(readings):
            self.read()
            if wait and self.recorder.scribe:
                self.recorder.scribe.wait()
            if self.watch and self.host.clock >= self.watch.due:
                self.watch.judge(self.recorder.window, self.host.clock)
            load()
            self.host.clock += 10
        return self

    def archive(self):
        return Archive.in_directory(self.directory)

    @contextmanager
    def serving(self, web_config=None):
        """The URL of an agent with this history."""
        server = Server("127.0.0.1:0", web_config, lambda _: [self.host.scrape()], lambda: True)
        server.start(
            HistoryPages(self.recorder, lambda seconds: self.recorder.recent(seconds, self.read(True)))
        )
        try:
            yield server.url
        finally:
            server.close()


def stormy_night(directory, start=MIDNIGHT):
    """Two hours. `checkout` polls Consul from 00:30 to 00:35, and allocscope is down from 01:00 to 01:10."""
    for begin, minutes in ((0, 60), (70, 50)):
        host = Host("1.11.3")
        poller = host.allocate("checkout", "api", namespace="shop")
        others = [host.allocate("billing"), host.allocate("billing")]

        def ordinary(host=host, allocations=(poller, *others)):
            host.use_cpu(Owner("host", process="backup-tool"), 0.01)
            for allocation in allocations:
                host.use_cpu(allocation.task, 0.3)

        def storm(host=host, poller=poller):
            ordinary()
            host.ask_consul(poller.task, "/v1/agent/services", 400, 100_000)

        recording = Recording(host, directory, start=start + 60 * begin, judging=True)
        with recording:
            if begin:
                recording.run(6 * minutes, ordinary)
            else:
                recording.run(180, ordinary).run(30, storm).run(151, ordinary)
    return poller
