"""A task fails at once and is restarted every second. The syncs that this makes belong to the same story."""

from tests.casebook.scenes import restarting
from tests.lab import jobs

SCENE = "no-cgroups"


def stage(scene):
    scene.cluster.submit(jobs.crash_loop("flaky", driver="exec"))
    scene.agent.eventually(lambda scrape: scrape.value("task_loop_starts_total"), timeout=30)


def expect(answer):
    answer.finds("restart-loop", "flaky", cause="exits by itself", remedy="alloc logs")
    answer.finds("statedb-syncs", "flaky", part_of="restart-loop")


def mend(scene):
    scene.replace(restarting(jobs.service("flaky", driver="exec")))
