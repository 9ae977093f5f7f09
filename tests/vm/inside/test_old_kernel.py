"""Linux 5.10 has BTF, and still cannot run the probes."""

import json
import subprocess

from tests.lab.agent import ALLOCSCOPE


def test_check_and_run_name_what_is_missing():
    done = subprocess.run([ALLOCSCOPE, "check", "--json"], capture_output=True, text=True)
    [failed] = [each for each in json.loads(done.stdout)["checks"] if each["status"] == "failed"]
    assert (done.returncode, failed["name"], failed["remedy"]) == (1, "kernel", "boot Linux 5.15 or later")
    assert "task storage (new in Linux 5.13)" in failed["detail"]
    assert "atomic fetch instructions (new in Linux 5.12)" in failed["detail"]

    done = subprocess.run([ALLOCSCOPE, "run", "--history.size=0"], capture_output=True, text=True)
    assert done.returncode and failed["detail"] in done.stderr and "Traceback" not in done.stderr
