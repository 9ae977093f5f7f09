"""Seven allocations have a Consul check that fails, outside a deployment. Two others never use Consul."""

from tests.casebook.scenes import with_group
from tests.lab import jobs

SCENE = "services"
CHECK = {"Type": "tcp", "PortLabel": "http", "Interval": 5 * 10**9, "Timeout": 10**9}
JOB = with_group(
    jobs.service("unwell", count=7),
    Networks=[{"DynamicPorts": [{"Label": "http"}]}],
    Services=[{"Name": "unwell", "PortLabel": "http", "Checks": [CHECK]}],
)


def stage(scene):
    scene.run(
        JOB,
        with_group(
            jobs.service("bystander", count=2), Update={"MaxParallel": 2, "MinHealthyTime": 200 * 10**9}
        ),
    )


def expect(answer):
    finding = answer.finds("consul-polling", "unwell", "suspects", remedy="migrate block", severity="warning")
    assert sum(each["nomad_job"] == "unwell" for each in finding["suspects"]) == 7
    assert "bystander" not in answer.named("consul-polling", "suspects")


def mend(scene):
    scene.replace(with_group(JOB, Migrate={"MaxParallel": 1, "HealthCheck": "task_states"}))
