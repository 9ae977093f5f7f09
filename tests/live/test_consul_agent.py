"""The Nomad agent's own calls, and on whose behalf it makes them, against Consul's log of requests."""

import re
from collections import Counter

import pytest

from tests.lab import jobs, loads, programs
from tests.lab.host import Host
from tests.lab.support import SLOWDOWN, wait_for

SCRIPT = f'cd "$NOMAD_TASK_DIR"; echo begun >> checks; {loads.SHELL_SCAN}; echo done >> checks'


def with_service(job_id):
    check = {
        "Type": "script",
        "Command": str(programs.system("busybox")),
        "Args": ["sh", "-c", SCRIPT],
        "Interval": int(SLOWDOWN * 10**9),
        "Timeout": 30 * 10**9,
    }
    checks = [{"Name": name, **check} for name in ("alive", "well")]
    return jobs.service(job_id, Services=[{"Name": job_id, "Checks": checks}])


def served(consul, method, path, outcome="finished"):
    """What follows `path` in each request that Consul has logged. An "error" is also "finished"."""
    return re.findall(rf'Request {outcome}: method={method} url="?{path}([^\s?"]*)', consul.log())


# Later Nomads ask for a newer Consul than the packaged one.
@pytest.mark.parametrize("version", ["1.3.14", pytest.param("1.6.3", marks=pytest.mark.slow)])
def test_registration_checks_and_deregistration_carry_their_allocation(lab, version):
    # On cgroup v2, old Nomads' own device filter denies /dev/null to the checks once a second task starts.
    host = Host(lab, version, no_cgroups=True, consul={"persistent": True, "config": {"log_level": "debug"}})
    both = [with_service("first"), with_service("second")]
    allocs = [host.cluster.run(job)[0] for job in both]

    def all_checks():
        checks = host.consul.get("/v1/agent/checks")
        return len(checks) == 4 and {id: check["ServiceID"] for id, check in checks.items()}

    service_of_check = wait_for(all_checks, "the checks")
    alloc_of_check = {id: next(a for a in allocs if a in service) for id, service in service_of_check.items()}

    def updates():
        """The accepted ones: a first result can come before its check's registration, and so be nobody's."""
        every, refused = (
            Counter(
                alloc_of_check[id] for id in served(host.consul, "PUT", "/v1/agent/check/update/", outcome)
            )
            for outcome in ("finished", "error")
        )
        return every - refused

    def runs_of(alloc):
        return Counter((host.cluster.alloc_dir / alloc / "main/local/checks").read_text().split())

    wait_for(lambda: all(updates()[alloc] >= 4 for alloc in allocs), "updates of each check")
    wait_for(lambda: all(runs_of(alloc)["done"] >= 4 for alloc in allocs), "runs of each check")
    with host.another_agent() as late:

        def check_late(scrape):
            route = "/v1/agent/check/update/:id"
            assert set(scrape.by("consul_requests_total", "alloc_id", route=route)) == set(allocs)

        late.eventually(check_late)
    for job in both:
        host.cluster.stop_job(job)
    wait_for(lambda: not host.consul.get("/v1/agent/services"), "deregistration")

    def check(scrape):
        def by_alloc(route, **labels):
            return scrape.by("consul_requests_total", "alloc_id", role="agent", route=route, **labels)

        assert by_alloc("/v1/agent/check/update/:id", code="200") == updates()
        gone = served(host.consul, "PUT", "/v1/agent/service/deregister/")
        assert by_alloc("/v1/agent/service/deregister/:id") == {
            a: sum(a in id for id in gone) for a in allocs
        }
        register = "/v1/agent/service/register"
        assert set(by_alloc(register)) == set(allocs)
        assert sum(by_alloc(register).values()) == len(served(host.consul, "PUT", register))
        # Nothing proves for whom the agent asks this.
        assert by_alloc("/v1/agent/self") == {"": len(served(host.consul, "GET", "/v1/agent/self"))}
        assert set(by_alloc("/v1/agent/services")) == {""}

        # A script check is the task's, not its executor's. Stopping the job may have cut one short.
        for alloc in allocs:
            runs = runs_of(alloc)
            assert (
                4
                <= runs["done"]
                <= scrape.sum("proc_scans_total", role="task", alloc_id=alloc)
                <= runs["begun"]
            )
            # Each of the two checks may also have been ended before its first command.
            assert runs["begun"] <= scrape.sum("task_execs_total", alloc_id=alloc) <= runs["begun"] + 2
        by_job = scrape.by(
            "job_consul_requests_total",
            "nomad_job",
            role="agent",
            route="/v1/agent/check/update/:id",
            code="200",
        )
        assert by_job == {job["ID"]: updates()[alloc] for job, alloc in zip(both, allocs, strict=True)}

    host.agent.eventually(check)
