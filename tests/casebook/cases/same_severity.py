"""Scans at 20 times the limit, and one OOM kill. What the alerts select is as grave as `diagnose` says."""

from allocscope.model import metrics
from tests.casebook.scenes import python_job

SCENE = "tasks"
SCANS = "while True:\n  for _ in range({scans}): os.listdir('/proc')\n  time.sleep({pause})"


def stage(scene):
    scene.run(python_job("watchdog", SCANS.format(scans=25, pause=0.2), cpu=1000))


def during(scene):
    scene.cluster.run(python_job("hungry", "kept = b'x' * (100 << 20)", memory=32), "failed")


def awaits(window):
    """The agent's own verdict."""
    return window.now(metrics.FINDING).where(severity="critical").by("nomad_job").keys() >= {
        "watchdog",
        "hungry",
    }


def expect(answer):
    for kind, job in (("proc-scans", "watchdog"), ("oom", "hungry")):
        finding = answer.finds(kind, job, first=False, severity="critical")
        served = answer.window.now(metrics.FINDING).where(kind=kind, nomad_job=job)
        assert {(each["severity"], each["cause"]) for each, _ in served} == {
            (finding["severity"], finding["cause_label"])
        }


def mend(scene):
    scene.replace(python_job("watchdog", SCANS.format(scans=1, pause=5), cpu=1000))
