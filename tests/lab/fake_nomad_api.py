"""A stand-in for Nomad's HTTP API on a port of its own, for the failures that a real one is slow to show."""

import json
import socketserver
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.lab.fake_nomad_state import NODE_ID


class Request(NamedTuple):
    path: str
    query: dict
    headers: dict
    peer: object


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        request = Request(unquote(url.path), query, dict(self.headers), self.client_address)
        self.server.requests.append(request)
        with suppress(OSError):
            self.server.answer(self, request)

    def reply(self, body=None, status=200, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(content)
        self.wfile.flush()

    def log_message(self, *_):
        pass


class Server(socketserver.ThreadingTCPServer):
    """Calls `answer(handler, request)` for each request. Use as a context manager."""

    daemon_threads = True

    def __init__(self, answer, tls=None, unix_path=None):
        self.answer, self.requests = answer, []
        if unix_path:
            self.address_family = socketserver.UnixStreamServer.address_family
        super().__init__(str(unix_path) if unix_path else ("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        scheme = "https" if tls else "http"
        self.url = f"unix://{unix_path}" if unix_path else f"{scheme}://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """Clients hang up on purpose here."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class FakeNomad(Server):
    """One node, with blocking queries and paging. Its waits pass `speed` times faster than they are asked."""

    def __init__(self, speed=1):
        self.speed = speed
        self.index = self.node_index = self.list_index = 100
        self.allocations, self.elsewhere, self.evaluations, self.purged = [], [], [], set()
        self.max_page = 10**6
        self.blocks = True
        self.version = "1.4.9"
        # Without these, it lists evaluations as servers before 1.2.4 and before 1.3 do.
        self.has_wildcard = self.has_order = True
        # Gives the status with which to refuse a request, if any.
        self.refuse = lambda request: None
        self.held = self.most_held = 0
        self._changed = threading.Condition()
        super().__init__(self._answer)

    def add(self, *allocations):
        with self._changed:
            self.allocations = [*self.allocations, *allocations]
            self.list_index = self.index = self.index + 1
            self._changed.notify_all()

    def update_node(self, *, wake=True, finish=True):
        """Makes an evaluation for each job here, as Nomad did up to 1.11.1."""
        with self._changed:
            self.index += 2
            jobs = {(each["Namespace"], each["JobID"]): each["Job"]["Type"] for each in self.allocations}
            for (namespace, job), kind in jobs.items():
                self.evaluate(job, namespace, kind, finish=finish)
            if wake:
                self.node_index = self.index - 1
            self.index += 1
            self._changed.notify_all()

    def evaluate(self, job, namespace="default", kind="batch", *, finish=True, **fields):
        self.evaluations.append(
            {
                "ID": f"eval-{len(self.evaluations)}",
                "Namespace": namespace,
                "JobID": job,
                "Type": kind,
                "TriggeredBy": "node-update",
                "NodeID": NODE_ID,
                "Status": "complete" if finish else "pending",
                "CreateIndex": self.index,
                "ModifyIndex": self.index + finish,
                "CreateTime": time.time_ns()
                if not self._same_burst()
                else self.evaluations[-1]["CreateTime"],
                **fields,
            }
        )

    def _same_burst(self):
        return self.evaluations and self.evaluations[-1]["CreateIndex"] == self.index

    def _block(self, query, index):
        if self.blocks and "index" in query:
            with self._changed:
                self.held += 1
                self.most_held = max(self.most_held, self.held)
                seconds = int(query["wait"].removesuffix("ms")) / 1000 / self.speed
                self._changed.wait_for(lambda: index() > int(query["index"]), seconds)
                self.held -= 1

    def _answer(self, handler, request):
        path, query = request.path, request.query
        if status := self.refuse(request):
            return handler.reply(b"refused", status)
        if path == "/v1/agent/self":
            return handler.reply(
                {"config": {"ACL": {"Enabled": False}}, "stats": {"client": {"node_id": NODE_ID}}}
            )
        if path == "/v1/agent/members":
            members = [("alive", "here"), ("alive", "here"), ("left", "here"), ("alive", "elsewhere")]
            rows = [
                {"Status": status, "Tags": {"build": self.version, "region": at}} for status, at in members
            ]
            return handler.reply({"ServerRegion": "here", "Members": rows})
        if path == f"/v1/node/{NODE_ID}":
            self._block(query, lambda: self.node_index)
            attributes = {"nomad.version": self.version, "cpu.totalcompute": "9000", "cpu.numcores": "4"}
            return handler.reply(
                {"Name": "from-api", "Attributes": attributes}, X_Nomad_Index=self.node_index
            )
        if path == f"/v1/node/{NODE_ID}/allocations":
            self._block(query, lambda: self.list_index)
            return self._page(handler, query, self.allocations, self.list_index)
        if path == "/v1/evaluations":
            # It ignores the filter, as old servers do.
            with self._changed:
                rows = self.evaluations[::-1] if self.has_order else self.evaluations[:]
            if not self.has_wildcard:
                rows = [row for row in rows if row["Namespace"] == query["namespace"]]
            return self._page(handler, query, rows, self.index)
        job, _, below = path.removeprefix("/v1/job/").rpartition("/")
        tables = {"evaluations": self.evaluations, "allocations": self.allocations + self.elsewhere}
        if below in tables:
            return self._page(
                handler, query, [row for row in tables[below] if row["JobID"] == job], self.index
            )
        if path.startswith("/v1/job/") and path.removeprefix("/v1/job/") not in self.purged:
            return handler.reply({"CreateIndex": 1, "ModifyIndex": self.index})
        return handler.reply(b"not found", 404)

    def _page(self, handler, query, rows, index):
        start = int(query.get("next_token", 0))
        end = start + min(int(query.get("per_page", self.max_page)), self.max_page)
        more = {"X_Nomad_NextToken": end} if end < len(rows) else {}
        handler.reply(rows[start:end], X_Nomad_Index=index, **more)
