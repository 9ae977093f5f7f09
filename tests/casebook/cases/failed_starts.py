"""An exec task asks for a capability that is not allowed, and each failed start leaves an executor."""

from allocscope.model import metrics
from tests.casebook.scenes import jobs_in
from tests.lab import jobs

SCENE = "services"


def stage(scene):
    scene.cluster.run(
        jobs.service("privileged", driver="exec", count=2, config={"cap_add": ["sys_time"]}), "failed"
    )


def awaits(window):
    return "privileged" in jobs_in(window, window.now(metrics.ORPHANS))


def expect(answer):
    finding = answer.finds("orphans", "privileged", first=False, cause="failed to start", remedy="1.9.4")
    assert "state.db" not in finding["cause"]


def mend(scene):
    scene.end_orphans("privileged")
