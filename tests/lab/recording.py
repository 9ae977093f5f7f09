"""A made-up host with the real recorder, on a clock that the test moves."""

from contextlib import contextmanager

from allocscope.exporter.history_pages import HistoryPages
from allocscope.exporter.server import Server
from allocscope.history.archive import Archive
from allocscope.history.recorder import Recorder

# 2023-11-15 00:00:00 UTC
MIDNIGHT = 1_700_006_400


class Recording:
    """`host` is one of tests.lab.synthetic. Its `clock` is the steady one."""

    def __init__(self, host, directory, cap=256 * 10**6, start=MIDNIGHT):
        self.host, self.directory = host, directory
        self.wall_offset = start - host.clock
        host.started_at = start
        self.recorder = Recorder(host.ledger, directory, cap, lambda: self.now)
        self.pages = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.recorder.close()

    @property
    def now(self):
        return self.host.clock + self.wall_offset

    def read(self, wanted=False):
        self.pages.append(self.host.scrape())
        return self.recorder.note(lambda: {"process_start_time_seconds": self.host.started_at}, wanted=wanted)

    def run(self, readings, load=lambda: None, wait=True):
        """Each is followed by 10 s of `load`."""
        for _ in range(readings):
            self.read()
            if wait and self.recorder.scribe:
                self.recorder.scribe.wait()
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
