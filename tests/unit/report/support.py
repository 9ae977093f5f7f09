"""A small HTTP server on the loopback interface, and made-up reports."""

import json
import threading
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import numpy as np

from allocscope.report import windows, wording
from allocscope.report.advice import Evidence, Policy, advise, no_advice
from allocscope.report.cluster import Group, GroupKey, TaskSpec
from allocscope.report.demand import Readings, TaskPool
from allocscope.report.model import Report, Row, Sheet
from allocscope.report.queries import TICKS
from allocscope.report.resources import CPU, MEMORY
from allocscope.report.samples import Samples
from allocscope.report.statistics import Pool
from allocscope.report.windows import DAY, HOUR, Grid

POLICY = Policy(headroom=20, min_history=2 * DAY, least_cpu=10)
HOURS = 14 * 24
END = 1_750_032_000


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes

    @property
    def path(self):
        return urlsplit(self.target).path

    @property
    def form(self):
        return dict(parse_qsl(self.body.decode() or urlsplit(self.target).query))


@dataclass
class Reply:
    status: int = 200
    body: object = b""
    headers: dict = field(default_factory=dict)
    delay: float = 0


def refusal(status, text):
    return Reply(status, {"status": "error", "errorType": "execution", "error": text})


class Server:
    """`answer(request)` returns a Reply. A body that is not bytes goes as JSON."""

    def __init__(self, answer, tls=None):
        self.requests = requests = []
        self._closing = closing = threading.Event()

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                requests.append(request := Request(self.command, self.path, self.headers, body))
                reply = answer(request)
                if closing.wait(reply.delay):
                    return
                content = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
                self.send_response(reply.status)
                for name, value in {"Content-Length": len(content), **reply.headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()


def figures_of(*allocations, reserved=100):
    """Each allocation is its MHz at every step."""
    pool = Pool(Grid(END, HOUR, len(allocations[0])))
    for mhz in (np.array(each, float) for each in allocations):
        pool.add(Samples(mhz, mhz, np.zeros(len(mhz)) + reserved, 0, [TICKS.name]))
    return pool.figures()


def pool_of(use, doubts=None):
    """`use` has a value for each hour. One number stands for two steady weeks."""
    levels = np.array(use, float) if np.ndim(use) else np.full(HOURS, float(use))
    pool = TaskPool(len(levels), HOUR, by_run=False)
    pool.add(Readings(levels, levels, doubts or {}, ["allocscope"]))
    return pool


def task_of(name="main", mhz=None, mb=None, *, oversubscribed=False, evidence=None, policy=POLICY, **spec):
    """The advice for a task that uses this much. `spec` is what its job reserves."""
    task = TaskSpec(name, **{"cpu": 100, "memory": 300, "driver": "docker", **spec})
    group = Group(GroupKey("default", "job", "group"), "job", "service", oversubscribed=oversubscribed)
    uses = {resource: use for resource, use in ((CPU, mhz), (MEMORY, mb)) if use is not None}
    pools = {each: use if isinstance(use, TaskPool) else pool_of(use) for each, use in uses.items()}
    return advise(group, task, Evidence(pools, **(evidence or {})), policy)


def row_of(job, *by_window, allocated=100, count=1, group="group", namespace="default", tasks=()):
    """Figures, "no data" or "error" for the first windows. Without `tasks`, one task uses the p95."""
    measured = dict(zip(windows.WINDOWS, by_window, strict=False))
    if "error" in by_window:
        tasks = [no_advice(TaskSpec("main", allocated, 300), "error", wording.FAILED)]
    elif not tasks:
        levels = [each.use.p95 for each in by_window if not isinstance(each, str)]
        tasks = [task_of(mhz=max(levels, default=None), cpu=allocated)]
    specs = {task.spec.name: task.spec for task in tasks}
    about = Group(GroupKey(namespace, job, group), job, "service", count, specs)
    return Row(about, about.reservation(), count, measured, list(tasks))


def sheet_of(name, *rows, **more):
    steps = {window: window.step for window in rows[0].windows} if rows else {}
    return Sheet(name, list(rows), steps, core_mhz=1000, **more)


def report_of(*sheets, **more):
    return Report(END, list(sheets[0].rows[0].windows), wording.rule(20, 2 * DAY), list(sheets), **more)
