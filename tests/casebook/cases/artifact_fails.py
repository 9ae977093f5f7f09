"""An artifact cannot be downloaded, and Nomad tries again and again (hashicorp/nomad#16344)."""

from tests.casebook.scenes import restarting
from tests.lab import jobs

SCENE = "templates-tls"


def stage(scene):
    artifact = {"GetterSource": f"{scene.consul.url}/v1/kv/no-such-artifact", "RelativeDest": "local/"}
    scene.cluster.submit(restarting(jobs.service("downloader", Artifacts=[artifact]), delay=2))
    scene.agent.eventually(lambda scrape: scrape.value("node_task_restarts_total", role="task"))


def expect(answer):
    answer.finds("restart-loop", "downloader", first=False, cause="fails before it runs", remedy="download")
