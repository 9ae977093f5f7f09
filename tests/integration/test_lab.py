"""The lab keeps to itself, and leaves nothing behind however its owner ends."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.sandbox import CHECKOUT
from tests.lab.support import wait_for

OWNER = """
import json, signal
from tests.lab.sandbox import Lab
signal.signal(signal.SIGINT, signal.default_int_handler)
with Lab() as lab:
    lab.run(["sh", "-c", "setsid sleep 3600 > /dev/null 2>&1 &"])
    traces = [lab.directory, *lab.groups, *(f"/proc/{pid}/exe" for pid in lab.pids())]
    print(json.dumps(traces, default=str), flush=True)
    signal.pause()
"""


def test_lab_has_only_loopback_and_is_its_own_cgroup_root(lab):
    assert [link["ifname"] for link in json.loads(lab.run(["ip", "-json", "link", "show", "up"]).stdout)] == [
        "lo"
    ]
    paths = {line.split(":", 2)[2] for line in lab.run(["cat", "/proc/self/cgroup"]).stdout.splitlines()}
    assert paths <= {"/", "/lab.scope"}


@pytest.mark.usefixtures("lab")  # For its verdict on privileges.
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_owner(how):
    with subprocess.Popen([sys.executable, "-c", OWNER], cwd=CHECKOUT, stdout=subprocess.PIPE) as owner:
        traces = [Path(trace) for trace in json.loads(owner.stdout.readline())]
        assert all(trace.exists() for trace in traces)
        owner.send_signal(how)
    wait_for(lambda: not any(trace.exists() for trace in traces), "the lab to be removed")
