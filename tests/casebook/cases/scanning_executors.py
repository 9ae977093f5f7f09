"""Each executor without a cgroup lists /proc every 5 s."""

from tests.lab import loads

SCENE = "no-cgroups"
JOB = loads.proc_scans(count=4)


def stage(scene):
    scene.run(JOB)


def expect(answer):
    finding = answer.finds("proc-scans", JOB["ID"], cause="1.3.14", remedy="Remove no_cgroups")
    executors = [each for each in finding["culprits"] if each["nomad_job"] == JOB["ID"]]
    assert len({each["pid"] for each in executors if each["role"] == "executor"}) == 4


def mend(scene):
    scene.configure_client("", instead_of="no_cgroups = true")
    scene.replace(JOB)
