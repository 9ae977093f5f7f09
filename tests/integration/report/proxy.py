"""A gateway in front of the lab's Prometheus or Nomad, which can demand credentials and misbehave."""

import http.client
import threading
from urllib.parse import urlsplit

from tests.unit.report.support import Reply, Server


class Proxy(Server):
    """`interfere(request)` returns a Reply in place of the real one, or None."""

    def __init__(
        self, lab, upstream, interfere=lambda request: None, *, prefix="", tls=None, upstream_tls=None
    ):
        self.in_flight = self.most_in_flight = 0
        lock = threading.Lock()

        def forward(request):
            address = urlsplit(upstream).netloc
            connection = (
                http.client.HTTPSConnection(address, context=upstream_tls)
                if upstream_tls
                else http.client.HTTPConnection(address)
            )
            with lab.network():
                connection.connect()
            target = request.target.removeprefix(prefix)
            connection.request(request.method, target, request.body or None, dict(request.headers))
            with connection.getresponse() as response:
                headers = {k: v for k, v in response.getheaders() if k.lower().startswith("x-nomad")}
                reply = Reply(response.status, response.read(), headers)
            connection.close()
            return reply

        def answer(request):
            with lock:
                self.in_flight += 1
                self.most_in_flight = max(self.most_in_flight, self.in_flight)
            try:
                return (
                    (interfere(request) or forward(request))
                    if request.path.startswith(prefix)
                    else Reply(404)
                )
            finally:
                with lock:
                    self.in_flight -= 1

        with lab.network():
            super().__init__(answer, tls)
        self.url += prefix
