"""Log streams that are never closed make the agent hold ever more files (hashicorp/nomad#2024)."""

from tests.casebook.scenes import python_job

SCENE = "tasks"
FOLLOWS = """
    path = '/v1/client/fs/logs/' + os.environ['NOMAD_ALLOC_ID'] + '?task=main&type=stdout&follow=true'
    streams = []
    while len(streams) < 900:
        streams.append(socket.create_connection(('127.0.0.1', 4646)))
        streams[-1].sendall(f'GET {path} HTTP/1.1\\r\\nHost: nomad\\r\\n\\r\\n'.encode())
        time.sleep(0.25)
"""


def stage(scene):
    scene.run(python_job("tailer", FOLLOWS))


def expect(answer):
    answer.finds("process-leak", "tailer", first=False, cause="not closed", remedy="/proc/PID/fd")
    answer.finds("process-leak", "agent", first=False, remedy="close the log streams")


def mend(scene):
    scene.replace(python_job("tailer", ""))
