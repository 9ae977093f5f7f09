"""200 ended allocations of one job are saved in every snapshot, while another job's task comes and goes."""

from allocscope.model import metrics
from tests.casebook.scenes import templates
from tests.lab import jobs

SCENE = "old-host"
COUNT = 200
# Nomad refuses this user before it starts any process, so the allocations end quickly.
FAILING = jobs.batch("export", driver="exec", count=COUNT, User="root")
# A group that does not run is still part of the job that each allocation carries.
[LARGE] = jobs.batch("unused", count=0, Templates=templates("x" * 500_000))["TaskGroups"]


def stage(scene):
    scene.cluster.run(FAILING | {"TaskGroups": [*FAILING["TaskGroups"], LARGE | {"Name": "large"}]}, "failed")
    scene.agent.expect(COUNT, "allocations", state="terminal", timeout=60)


def during(scene):
    scene.run(jobs.batch("cron"))


def awaits(window):
    """A snapshot."""
    return window.increase(metrics.STATEDB_REWRITES, node=True).without(cause="task").total() >= COUNT / 2


def expect(answer):
    answer.finds("statedb-syncs", "export", cause="ended ones too", remedy="nomad system gc")
    assert "cron" not in answer.named("statedb-syncs")


def mend(scene):
    scene.collect_garbage()
