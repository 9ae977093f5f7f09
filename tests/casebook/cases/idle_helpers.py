"""The idle executors and logmons of one job hold over a sixteenth of the host's memory."""

import os

from tests.lab import jobs
from tests.lab.support import Unavailable

SCENE = "templates-tls"
# An executor and a logmon together hold a little more than this.
HELPER_BYTES = 45 * 2**20
COUNT = max(12, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 16 // HELPER_BYTES)


def stage(scene):
    if COUNT > 100:
        raise Unavailable("this host has too much memory to fill a sixteenth of it with helpers")
    scene.run(jobs.service("tiny", count=COUNT))


def expect(answer):
    finding = answer.finds(
        "nomad-overhead", "tiny", cause="memory", remedy="fewer, larger", cause_label="memory"
    )
    assert "collection_interval" not in finding["remedy"] and "Log less" not in finding["remedy"]


def mend(scene):
    scene.cluster.submit(jobs.service("tiny", count=2))
    scene.agent.expect(2, "job_processes", nomad_job="tiny", role="executor", timeout=60)
