"""The rules inside the agent: the series that they become, and the operator's limits and silences."""

import pytest

from allocscope.errors import UserError
from allocscope.findings.kinds import KINDS
from allocscope.findings.tuning import Tuning
from allocscope.findings.verdict import judge
from allocscope.findings.watch import Watch
from allocscope.history.recorder import Recorder
from allocscope.model import metrics
from tests.lab.synthetic import AGENT, Host

MIB = 2**20


class Agent:
    """A made-up host with the real recorder, judged as the collector does it."""

    def __init__(self, limits=(), silences=()):
        self.host = host = Host("1.11.3")
        self.history = Recorder(host.ledger, wall_clock=lambda: host.clock)
        self.watch = Watch(Tuning.from_flags(limits, silences), "6.1.0", host.clock)
        self.publish()

    def publish(self):
        for metric, rows in self.watch.rows().items():
            self.host.ledger.replace(metric, rows)

    def run(self, seconds, load=lambda: None):
        for _ in range(seconds // 10):
            self.host.scrape()
            self.history.note(dict)
            if self.host.clock >= self.watch.due:
                self.verdict = self.watch.judge(self.history.window, self.host.clock)
                self.publish()
            load()
            self.host.clock += 10

    def served(self, metric=metrics.FINDING):
        return set(self.watch.rows()[metric])

    def diagnose(self):
        return judge(self.history.window(65))


def test_every_kind_is_unknown_until_the_first_verdict():
    agent = Agent()
    assert agent.served(metrics.FINDING_UNKNOWN) == {(name,) for name in KINDS}
    agent.run(20)
    assert not agent.served(metrics.FINDING_UNKNOWN) and not agent.served()
    assert agent.verdict.headline == "No harm was found."


def test_a_failure_to_judge_leaves_every_kind_unknown():
    agent = Agent()
    agent.run(20)
    with pytest.raises(ZeroDivisionError):
        agent.watch.judge(lambda seconds: 1 / 0, 20)
    assert len(agent.served(metrics.FINDING_UNKNOWN)) == len(KINDS)


def test_the_series_have_the_severity_that_diagnose_gives():
    agent = Agent()
    task = agent.host.allocate("scanner").task
    agent.run(90, lambda: agent.host.charge(metrics.PROC_SCANS, task, 1000))
    assert agent.diagnose().findings["proc-scans"].severity == "critical"
    assert agent.served() == {("proc-scans", "all", "critical", "task", "default", "scanner", "group", "")}
    agent.run(140)
    assert not agent.served()


def test_each_job_is_served_with_its_own_cause_and_severity():
    agent = Agent()
    careless, hoarder = (agent.host.allocate(job).task for job in ("careless", "hoarder"))
    agent.host.gauges[metrics.ZOMBIES][careless] = 60
    agent.run(
        90, lambda: agent.host.gauges[metrics.OPEN_FILES].update({hoarder: 500 + int(agent.host.clock)})
    )
    assert {(job, cause, severity) for _, cause, severity, _, _, job, _, _ in agent.served()} == {
        ("careless", "zombies", "warning"),
        ("hoarder", "files", "info"),
    }


@pytest.mark.parametrize("moment", range(10, 150, 10))
def test_one_kill_at_any_moment_is_served_for_five_minutes(moment):
    agent = Agent()
    agent.run(moment)
    agent.host.charge(metrics.OOM_KILLS, agent.host.allocate("hungry").task, 1)
    for seconds in (70, 230):
        agent.run(seconds)
        assert [labels[:3] for labels in agent.served()] == [("oom", "limit", "critical")]
    assert "The agent found oom shortly before this window" in agent.diagnose().notes[-1]
    agent.run(200)
    assert not agent.served()


@pytest.mark.parametrize(
    ("limits", "silences", "named"),
    [
        ([], [], ["loud", "modest"]),
        (["proc-scans.all=500"], [], []),
        (["Proc-Scans.ALL=5e2"], [], []),
        ([], ["proc-scans"], []),
        ([], ["proc-scans:loud"], ["modest"]),
        (["proc-scans.all=20"], ["proc-scans:loud"], []),
        ([], ["proc-scans:loud@other", "oom:loud"], ["loud", "modest"]),
    ],
)
def test_the_agent_and_diagnose_both_honour_the_settings(limits, silences, named):
    agent = Agent(limits, silences)
    scans = {agent.host.allocate("loud").task: 300, agent.host.allocate("modest").task: 100}
    agent.run(90, lambda: [agent.host.charge(metrics.PROC_SCANS, *each) for each in scans.items()])
    verdict = agent.diagnose()
    assert [party.name for each in verdict.findings.values() for party in each.culprits] == named
    assert sorted(labels[5] for labels in agent.served()) == named
    assert ("loud" in verdict.headline) == ("loud" in named)
    assert len(verdict.notes) == bool(limits) + bool(silences)


def test_a_silenced_job_does_not_hide_another_with_the_same_trouble():
    agent = Agent(silences=["log-flood:expected"])
    loggers = [agent.host.allocate(job).logmon for job in ("expected", "surprise")]
    agent.run(90, lambda: [agent.host.charge(metrics.DISK_WRITTEN, each, 10**8) for each in loggers])
    assert [labels[5] for labels in agent.served()] == ["surprise"]


@pytest.mark.parametrize(
    ("limits", "silences", "message"),
    [
        (["scans.all=5"], [], "names the kind 'scans'; give one of agent-"),
        (["proc-scans=5"], [], "with one of executors, all"),
        *(
            (["proc-scans.all" + end], [], "a plain number above 0")
            for end in ("", "=0", "=nan", "=5%", "=-1")
        ),
        ([], ["oom:"], "KIND:JOB@NAMESPACE"),
        ([], ["web:oom"], "names the kind 'web'"),
    ],
)
def test_a_mistyped_setting_is_refused(limits, silences, message):
    with pytest.raises(UserError, match=message):
        Tuning.from_flags(limits, silences)


@pytest.mark.parametrize(
    ("memory", "allocations", "found"),
    [
        (lambda minute: 200 + 10 * minute, lambda minute: 20, True),
        (lambda minute: 400 + 80 * (minute % 5), lambda minute: 20, False),
        (lambda minute: 100 if minute < 20 else 600, lambda minute: 0 if minute < 20 else 200, False),
    ],
    ids=["a leak", "the collector's saw", "a node that fills"],
)
def test_the_agents_memory_over_an_hour(memory, allocations, found):
    agent = Agent()

    def load():
        minute = int(agent.host.clock // 60)
        agent.host.gauges[metrics.MEMORY_ANON][AGENT] = memory(minute) * MIB
        agent.host.ledger.replace(metrics.ALLOCATIONS, {("live",): allocations(minute)})

    agent.run(3600, load)
    findings = agent.diagnose().findings
    assert list(findings) == ["agent-memory"] * found
    assert all(each.seconds_left > 0 for each in findings.values())
