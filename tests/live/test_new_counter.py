"""The counter of docs/adding-a-counter.md, added to a copy of the source."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.lab.agent import Allocscope
from tests.lab.puppet import spawn_puppet
from tests.lab.sandbox import CHECKOUT


@pytest.mark.slow
def test_three_pieces_make_a_counter(lab):
    page = (CHECKOUT / "docs/adding-a-counter.md").read_text()
    row, probe, signal = re.findall(r"```(?:python|c)\n(.*?)```", page, re.DOTALL)
    copy = lab.make_directory("copy")
    for directory in ("agent", "bpf"):
        shutil.copytree(CHECKOUT / directory, copy / directory)
    table = copy / "agent/allocscope/model/metrics.py"
    table.write_text(table.read_text().replace("\nPROBES = ", f"\n{row}PROBES = "))
    (copy / "bpf/forks.bpf.c").write_text(probe)
    (copy / "agent/allocscope/signals/forks.py").write_text(signal)
    subprocess.run([sys.executable, shutil.copy(CHECKOUT / "hatch_build.py", copy), "forks"], check=True)

    agent = Allocscope(lab, env={"PYTHONPATH": str(copy / "agent")})
    agent.expect(1, "probe_up", probe="forks")
    puppet = spawn_puppet(lab)
    before = agent.scrape().sum("forks_total", **puppet.labels)
    puppet.fork_children(count=20)
    # A puppet starts a thread for each action.
    agent.expect(before + 21, "forks_total", **puppet.labels)
