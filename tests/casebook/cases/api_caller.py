"""A task fetches its logs through the client's API in a loop, which keeps the agent busy."""

from tests.casebook.scenes import python_job

SCENE = "disk-and-api"
FETCHES = """
    import http.client
    os.write(1, (b'x' * 99 + b'\\n') * 9000)
    agent = http.client.HTTPConnection('127.0.0.1', 4646)
    while True:
        agent.request('GET', '/v1/client/fs/logs/' + os.environ['NOMAD_ALLOC_ID'] + '?task=main&type=stdout')
        agent.getresponse().read()
        time.sleep({pause})
"""


def stage(scene):
    scene.run(python_job("shipper", FETCHES.format(pause=0), cpu=1000))


def expect(answer):
    answer.finds("nomad-overhead", "shipper", cause="HTTP API", remedy="call less often")


def mend(scene):
    scene.replace(python_job("shipper", FETCHES.format(pause=30), cpu=1000))
