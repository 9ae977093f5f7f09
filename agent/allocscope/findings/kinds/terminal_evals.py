"""terminal-evals."""

from allocscope.findings.events import agent_events
from allocscope.findings.finding import Advice, Finding, who
from allocscope.findings.kind import Bearer, Inquiry, Kind, Limit
from allocscope.findings.versions import spelled
from allocscope.model import metrics
from allocscope.model.owner import Job, Owner
from allocscope.model.units import count, number
from allocscope.model.window import Window

EVALUATIONS = Limit("evaluations", 1, "evaluation of a job whose allocations here have all ended")

_FIXED = (1, 11, 2)
_PURGE = "purge finished jobs with 'nomad job stop -purge', and find out why the node keeps changing."
_UPGRADE = f"Upgrade the servers to Nomad 1.11.3 or later. Until then, {_PURGE}"
_EVALUATES = (
    "evaluate every job with an allocation on a node, ended or not, whenever the node's status, eligibility"
    " or attributes change."
)


def _advice(window: Window) -> Advice:
    servers, clients = window.server_versions, window.nomad_versions
    if servers and servers[0] < _FIXED:
        return Advice(f"Servers on {spelled(servers[0])} {_EVALUATES}", _UPGRADE)
    if not servers and not (clients and clients[0] >= _FIXED):
        return Advice(f"The servers are possibly older than 1.11.2. Those {_EVALUATES}", _UPGRADE)
    return Advice(
        "Servers from 1.11.2 skip ended allocations, except those of a service that should still run."
        " Possibly this is such a service, which has failed.",
        "Fix the job, or stop it with 'nomad job stop'.",
    )


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    evals = window.increase(metrics.NODE_UPDATE_EVALS)
    # An agent that restarts registers anew. That is the news, and the jobs have done nothing.
    if not evals.where(allocs="terminal").total() or agent_events(window):
        return None
    running = {owner.alloc_id for owner in window.pids}
    # One ended allocation is enough to cause its job's evaluations.
    ended = {names[:2]: alloc_id for alloc_id, names in window.allocations.items() if alloc_id not in running}
    loads: dict[Bearer, float] = {}
    for labels, evaluations in evals.where(allocs="terminal"):
        job = labels["namespace"], labels["nomad_job"]
        loads[Owner("task", ended[job]) if job in ended else Job(*job, "")] = evaluations
    loads = inquiry.heeded(loads)
    total = sum(loads.values())
    if total < inquiry.limit(EVALUATIONS):
        return None
    evidence = [f"Its updates caused {count(evals.total(), 'evaluation')} in all"]
    if revivals := window.increase(metrics.JOB_REVIVALS).total():
        evidence.append(f"{number(revivals)} of them turned a dead job pending")
    culprits = inquiry.rank(loads, lambda of: count(of(loads), "evaluation"))
    return Finding(
        "info",
        "node-update",
        total / inquiry.limit(EVALUATIONS),
        f"{who(culprits)} is evaluated although it has ended here.",
        f"This node caused {count(total, 'evaluation')} of {count(len(loads), 'job')} whose allocations here"
        " have all ended.",
        [_advice(window)],
        culprits,
        evidence,
    )


KIND = Kind(
    "terminal-evals",
    "Ended jobs are evaluated again",
    {"node-update": "The node's status, eligibility or attributes changed."},
    (EVALUATIONS,),
    rule,
    needs=(metrics.NODE_UPDATE_EVALS,),
    each_job=True,
    events=("node-update",),
)
