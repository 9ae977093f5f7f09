"""22 allocations, four crons a minute, a service at 13% of a core on the default 100 MHz, and an operator."""

from tests.lab import jobs, loads
from tests.lab.support import wait_for

SCENE = "ordinary"
WEB = jobs.service("web", count=12, cpu=100)
SERVICES = [
    WEB,
    jobs.service("worker", driver="exec", count=9, cpu=100),
    loads.cpu_over_reservation("api", 0.13),
]


def stage(scene):
    scene.run(*SERVICES)
    for number in range(4):
        periodic = {"Enabled": True, "SpecType": "cron", "Spec": "* * * * *"}
        scene.cluster.submit(jobs.batch(f"cron-{number}", "sleep 2", cpu=100) | {"Periodic": periodic})


def during(scene):
    scene.cluster.set_eligible(False)
    scene.cluster.set_eligible(True)
    alloc_id = scene.cluster.wait(WEB)[0]
    for _ in range(2):
        before = scene.pid(alloc_id)
        scene.cluster.post(f"/v1/client/allocation/{alloc_id}/restart", {})
        wait_for(lambda before=before: scene.pid(alloc_id) != before, "the restart")


def expect(answer):
    assert answer.warnings() == {}
    assert answer.document["unknown"] == []
