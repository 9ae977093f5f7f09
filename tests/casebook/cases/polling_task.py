"""Three tasks fetch all of Consul's services and checks every 5 s."""

from tests.lab import loads
from tests.lab.support import wait_for

SCENE = "no-cgroups"


def stage(scene):
    loads.fill_consul(scene.consul)
    scene.run(loads.consul_polling("poller"))


def expect(answer):
    answer.finds("consul-polling", "poller", remedy="poll less often")


def mend(scene):
    scene.replace(loads.consul_polling("poller", period=600))
    checks = {"role": "task", "route": "/v1/agent/checks"}
    wait_for(lambda: len(scene.agent.scrape().by("consul_requests_total", "alloc_id", **checks)) == 6)
