"""A signal that raises while the agent runs."""

import sys

from tests.lab.agent import Allocscope
from tests.lab.puppet import spawn_puppet

# Runs allocscope with a signal that raises for as long as a file exists.
BREAKABLE = """
import os, sys
from allocscope.cli import main
from allocscope.signals.procscan import ProcScan

def read(self, original=ProcScan.read):
    if os.path.exists("broken"):
        raise KeyError("a-secret")
    original(self)

ProcScan.read = read
sys.exit(main())
"""


def test_it_is_down_alone_is_logged_once_and_comes_back_with_every_count(lab):
    (lab.directory / "breakable.py").write_text(BREAKABLE)
    agent = Allocscope(lab, program=lab.make_script("agent", f'exec {sys.executable} breakable.py "$@"'))
    puppet = spawn_puppet(lab)
    puppet.list_directory(times=2)
    agent.expect(2, "proc_scans_total", **puppet.labels)

    (lab.directory / "broken").touch()
    puppet.list_directory(times=3)
    puppet.sync(path="file", fsyncs=4)
    agent.expect(4, "fsyncs_total", **puppet.labels)
    scrape = agent.scrape()
    assert [probe for probe, up in scrape.by("probe_up", "probe").items() if not up] == ["procscan"]
    assert "proc_scans_total" not in scrape.text
    assert scrape.value("probe_read_seconds", probe="fsync") > 0

    (lab.directory / "broken").unlink()
    assert agent.expect(5, "proc_scans_total", **puppet.labels).value("probe_up", probe="procscan") == 1
    assert agent.log().count("the procscan probe is down") == 1
    assert "a-secret" not in agent.log()
