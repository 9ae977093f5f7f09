"""The usual bench: Consul, Nomad and allocscope in one lab."""

from tests.lab import truth
from tests.lab.agent import Allocscope
from tests.lab.consul import Consul
from tests.lab.nomad import Cluster


class Host:
    """allocscope starts before Nomad, so it counts all that Nomad ever did. Arguments go to Cluster."""

    def __init__(self, lab, *arguments, consul=None, **options):
        self.lab = lab
        self.consul = Consul(lab, **consul or {})
        self.agent = Allocscope(lab)
        self.cluster = Cluster(lab, *arguments, **options)

    def another_agent(self, *flags, **options):
        """A second allocscope, which finds everything already running."""
        return Allocscope(self.lab, *flags, port=self.lab.free_port(), **options)

    def assert_undisturbed(self, *puppets):
        """Every task still runs, has never restarted and is counted exactly; nothing was dropped."""
        truth.assert_processes_named(self.agent, self.cluster, *puppets)
        for puppet in puppets:
            truth.assert_all_signals_counted(self.agent, puppet)
            [allocation] = self.cluster.allocations(puppet.job)
            assert (allocation["ClientStatus"], allocation["TaskStates"]["main"]["Restarts"]) == (
                "running",
                0,
            )
            self.agent.expect({puppet.job["ID"]: 1}, "alloc_info", "nomad_job", alloc_id=puppet.alloc_id)
        assert not self.agent.scrape().dropped()
        assert "Traceback" not in self.agent.log()

    def assert_commits_exact(self, to_earlier_files=0):
        def check(scrape):
            commits = to_earlier_files + truth.commits(self.lab.inside(self.cluster.state_db))
            assert scrape.sum("statedb_commits_total") == commits
            assert scrape.sum("fsyncs_total", role="agent", file="state.db") >= 2 * commits

        self.agent.eventually(check)
