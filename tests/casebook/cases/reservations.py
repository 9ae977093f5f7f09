"""One task uses far more CPU than it reserves, and one far less. Neither harms anybody."""

from tests.lab import jobs, loads

SCENE = "no-cgroups"


def stage(scene):
    scene.run(loads.cpu_over_reservation("transcoder", share=0.1), loads.cpu_under_reservation("warehouse"))


def expect(answer):
    answer.finds(
        "cpu-over-reservation", "transcoder", first=False, remedy="Raise resources.cpu", severity="info"
    )
    answer.finds("cpu-under-reservation", "warehouse", remedy="lower resources.cpu", severity="info")


def mend(scene):
    scene.replace(
        jobs.job("transcoder", loads.workload_task("encode", "spin", {"share": 0.1}, "exec", cpu=2000))
    )
    scene.replace(jobs.service("warehouse", driver="exec", cpu=100))
