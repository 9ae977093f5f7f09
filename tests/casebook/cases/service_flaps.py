"""A second Nomad client on the same Consul agent keeps removing this one's service (hashicorp/nomad#9916)."""

from tests.casebook.scenes import restarting
from tests.lab import jobs

SCENE = "services"


def keep_removing(scene, url, seconds):
    [alloc_id] = scene.run(jobs.service("flapping", Services=[{"Name": "flapping"}]))

    def deregister():
        for service_id in scene.consul.get("/v1/agent/services"):
            if alloc_id in service_id:
                path = f"/v1/agent/service/deregister/{service_id}"
                scene.lab.http(url + path, method="PUT", tls=scene.tls and scene.tls.context)

    scene.repeat("the other client", deregister, seconds)


def stage(scene):
    # Each start of this one makes Nomad put all services back at once, so a short window would show flapping.
    scene.cluster.submit(restarting(jobs.service("brief", "sleep 2", Services=[{"Name": "brief"}])))
    keep_removing(scene, scene.consul.url, seconds=1)


def expect(answer):
    answer.finds("service-flapping", "flapping", "victims", cause="remove services", remedy="of its own")
    assert answer.named("service-flapping", "victims") == ["flapping"]


def mend(scene):
    scene.stop_repeating("the other client")
