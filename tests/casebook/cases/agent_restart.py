"""The Nomad agent restarts during the window, on a host with an ended batch job."""

from tests.lab import jobs

SCENE = "restart"


def stage(scene):
    scene.run(jobs.service("web", count=3), jobs.batch("cron", count=3))


def during(scene):
    scene.configure_client('client { meta { changed = "yes" } }')


def expect(answer):
    assert answer.document["headline"].startswith("The Nomad agent restarted")
    assert [event["kind"] for event in answer.document["events"]] == ["agent-restart"]
    assert (
        not {"terminal-evals", "statedb-syncs", "restart-loop", "nomad-overhead", "process-leak"}
        & answer.findings.keys()
    )
