"""The page at /."""

import html

from allocscope.exporter.landing import landing_page
from allocscope.findings.verdict import judge
from allocscope.model import metrics
from tests.lab.synthetic import Host


def test_it_gives_the_answer_and_the_remedy_and_a_name_stays_text():
    host, name = Host(), "<script>&"
    allocation = host.allocate(name)
    del host.probes["procscan"]
    with host.window() as window:
        host.charge(metrics.OOM_KILLS, allocation.task, 1)
    page = landing_page(judge(window)).decode()
    assert f"<h2>Job {html.escape(name)} was killed for lack of memory.</h2>" in page and name not in page
    assert f"PID {allocation.pids[allocation.task]}" in page and "Raise resources.memory" in page
    assert "Unknown: proc-scans" in page


def test_before_the_first_verdict_it_claims_no_health():
    assert b"no verdict yet" in landing_page(None)
