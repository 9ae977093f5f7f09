"""A task gives up on its blocking queries. Consul holds their sockets, and refuses another task."""

from tests.casebook.scenes import python_job

SCENE = "crowded-cpu"
ASKS = """
    while True:
        try:
            with socket.create_connection(('127.0.0.1', 8500), timeout={timeout}) as consul:
                consul.sendall(b'GET /v1/kv/key{query} HTTP/1.1\\r\\nHost: consul\\r\\n\\r\\n')
                consul.recv(9999)
        except OSError:
            time.sleep({pause_after_failure})
        time.sleep({pause})
"""


def stage(scene):
    scene.consul.put("/v1/kv/key", b"value")
    impatient = ASKS.format(timeout=0.01, query="?index=999999&wait=5m", pause=0, pause_after_failure=0.02)
    polite = ASKS.format(timeout=5, query="", pause=0.5, pause_after_failure=0)
    scene.run(python_job("impatient", impatient, cpu=1000), python_job("polite", polite, cpu=1000))
    scene.agent.eventually(
        lambda scrape: scrape.value("node_consul_refused_connections_total", role="task"), 30
    )


def expect(answer):
    answer.finds("consul-connection-cap", "impatient", cause="closes blocking queries", severity="critical")
    answer.finds("consul-connection-cap", "polite", "victims", first=False)
    assert "polite" not in answer.named("consul-connection-cap")
