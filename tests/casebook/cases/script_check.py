"""A script check spins for one second in ten, in a task that sleeps."""

from tests.lab import jobs, programs

SCENE = "services"


def job(seconds):
    script = f"import time\nwhile time.process_time() < {seconds}: pass"
    check = {
        "Name": "deep",
        "Type": "script",
        "Command": str(programs.system("python3")),
        "Args": ["-ISc", script],
    }
    check |= {"Interval": 10 * 10**9, "Timeout": 9 * 10**9}
    return jobs.service("checked", cpu=100, Services=[{"Name": "checked", "Checks": [check]}])


def stage(scene):
    scene.run(job(1))


def expect(answer):
    answer.finds("script-checks", "checked", cause="script check", remedy="cheaper", cause_label="checks")
    assert "checked" not in answer.named("cpu-over-reservation")


def mend(scene):
    scene.replace(job(0))
