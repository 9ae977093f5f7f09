"""A second Nomad client on the same Consul agent keeps removing this one's service (hashicorp/nomad#9916)."""

from tests.lab import jobs

SCENE = "services"


def stage(scene):
    def deregister():
        for service_id, service in scene.consul.get("/v1/agent/services").items():
            if service["Service"] == "flapping":
                scene.consul.put(f"/v1/agent/service/deregister/{service_id}")

    scene.run(jobs.service("flapping", Services=[{"Name": "flapping"}]))
    scene.repeat("the other client", deregister, 10)


def expect(answer):
    answer.finds("service-flapping", "flapping", "victims", cause="remove services", remedy="of its own")
