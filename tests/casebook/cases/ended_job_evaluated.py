"""A finished batch job is evaluated whenever the node's eligibility changes."""

from tests.lab import jobs

SCENE = "no-cgroups"
JOB = jobs.batch("export", driver="exec")


def stage(scene):
    scene.run(JOB)
    scene.repeat("toggling", lambda: [scene.cluster.set_eligible(state) for state in (False, True)], 4)


def expect(answer):
    answer.finds("terminal-evals", "export", first=False, remedy="job stop -purge", severity="info")


def mend(scene):
    scene.cluster.stop_job(JOB, purge=True)
    scene.cluster.server.request("/v1/system/gc", method="PUT")
