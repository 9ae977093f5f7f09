"""A remedy names only settings that this Nomad accepts. The ended allocations are another case's."""

import re

import pytest

from tests.casebook.cases.log_flood import LOGS
from tests.casebook.scenes import python_job
from tests.lab.sandbox import HttpError

SCENE = "old-host"
HCL = 'job "j" {{\n group "g" {{\n task "t" {{\n logs {{ {} }}\n }}\n }}\n}}'


def stage(scene):
    scene.cluster.post("/v1/jobs/parse", {"JobHCL": HCL.format("max_files = 1")})
    with pytest.raises(HttpError):
        scene.cluster.post("/v1/jobs/parse", {"JobHCL": HCL.format("disabled = true")})
    scene.run(python_job("chatty", LOGS.format(lines=2000), cpu=100))


def expect(answer):
    assert "disabled" not in answer.finds("log-flood", "chatty")["remedy"]
    answer.finds("statedb-syncs", "export", remedy="job_gc_threshold and batch_eval_gc_threshold")


def mend(scene):
    """A server refuses to start with a setting that it does not know."""
    scene.replace(python_job("chatty", LOGS.format(lines=1), cpu=100))
    settings = re.findall(r"\w+_threshold", scene.answer.findings["statedb-syncs"]["remedy"])
    path = scene.lab.directory / "server/thresholds.hcl"
    path.write_text("server {\n" + "".join(f'{name} = "1m"\n' for name in settings) + "}\n")
    scene.cluster.server.argv.append(f"-config={path}")
    scene.cluster.server.restart()
