"""template-renders."""

from itertools import pairwise

from allocscope.findings.finding import Advice, Finding, who
from allocscope.findings.kind import REPEATS, Inquiry, Kind, Limit
from allocscope.findings.readings import as_tasks, new_allocations, of_a_core
from allocscope.findings.versions import client_lacks, spelled
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.model.units import count, number
from allocscope.model.window import Window, values

RENDERS = Limit("renders", 1, "render a second for one job; a slower loop is `info`")

# Fewer are one change that reached a task with many templates. A new allocation renders them all, too.
_LEAST_RENDERS = 20
_FIRST_RENDERS = 50
_LOOP_FIXED = (1, 9, 7)
_TEMPLATE_ROUTES = ("/v1/kv/", "/v1/health/", "/v1/catalog/", "opaque")
_STEADIER = 'Give the templates a wait block, such as min = "10s", or have them read fewer and steadier keys.'
_UNSEEN = "No change in Consul was seen to account for this."
_BUG = "Before Nomad 1.9.7, a task with several templates can render them for ever after one change."
_UPGRADE = (
    "Upgrade the client to Nomad 1.9.7 or later. Until then, merge the task's templates into one, and replace"
    " the allocation with 'nomad alloc stop'."
)
_ADVICE = {
    "changes": Advice(
        "Consul keeps reporting changes to the agent, probably in what these templates read.", _STEADIER
    ),
    "loop": Advice(f"{_UNSEEN} It is probably a loop. {_BUG}", _UPGRADE),
    "unknown": Advice(
        f"{_UNSEEN} Possibly the templates read Nomad variables, Nomad services or Vault secrets that keep"
        " changing.",
        _STEADIER,
    ),
}


def _answers(window: Window) -> float | None:
    """How often Consul told the agent of something that templates watch."""
    if window.unknown(metrics.CONSUL_REQUESTS):
        return None
    routes = window.increase(metrics.CONSUL_REQUESTS, node=True).where(role="agent").by("route")
    encrypted = window.increase(metrics.CONSUL_TLS_EXCHANGES, node=True).where(role="agent").total()
    return encrypted + sum(n for route, n in routes.items() if route.startswith(_TEMPLATE_ROUTES))


def _steady(window: Window) -> dict[Owner, float]:
    """The renders of the tasks that have gone on rendering up to the end of the window."""
    renders = window.increase(metrics.TEMPLATE_RENDERS).at_least(max(REPEATS, window.seconds / 10)).by_owner()
    thirds = [window.samples[(len(window.samples) - 1) * part // 3] for part in range(4)]
    totals = [values(sample, metrics.TEMPLATE_RENDERS).by_owner() for sample in thirds]
    return as_tasks(
        {
            owner: n
            for owner, n in renders.items()
            if all(later.get(owner, 0) > earlier.get(owner, 0) for earlier, later in pairwise(totals))
        }
    )


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    if window.increase(metrics.TEMPLATE_RENDERS, node=True).total() < REPEATS:
        return None
    new, limit = new_allocations(window), inquiry.limit(RENDERS) * window.seconds
    renders = as_tasks(window.increase(metrics.TEMPLATE_RENDERS).by_owner())
    # One change reaches every allocation of a job, so each must have rendered several times.
    renders = {
        task: n for task, n in renders.items() if n > (_FIRST_RENDERS if task.alloc_id in new else REPEATS)
    }
    renders = inquiry.reaching(renders, max(limit, _LEAST_RENDERS))
    answers = _answers(window)
    changing = answers is not None and answers >= max(
        window.seconds / 10, sum(renders.values()) / _FIRST_RENDERS
    )
    looping = not changing and client_lacks(window, _LOOP_FIXED)
    # The loop never ends, so it is worth knowing of at any pace.
    if not (renders := inquiry.heeded(renders | (_steady(window) if looping else {}))):
        return None
    total = sum(renders.values())
    cause = "changes" if changing else "loop" if looping else "unknown"
    advice = [_ADVICE[cause]]
    # Consul's answers do not say whom they are for, so another job's changes can hide a loop.
    if changing and client_lacks(window, _LOOP_FIXED):
        advice.append(Advice(f"Or it is a loop. {_BUG}", _UPGRADE))
    elif looping:
        advice = [
            advice[0]._replace(
                cause=f"{advice[0].cause} This client runs {spelled(window.nomad_versions[0])}."
            )
        ]
    culprits = inquiry.rank(renders, lambda of: count(of(renders), "render"))
    agent = window.rate(metrics.CPU_SECONDS, node=True).where(role="agent").total()
    return Finding(
        "warning" if total >= limit else "info",
        cause,
        total / limit,
        f"{who(culprits)} makes Nomad render its templates again and again.",
        f"The agent renders {number(total / window.seconds)} templates a second for"
        f" {count(len(renders), 'task')}.",
        advice,
        culprits,
        [f"The agent uses {of_a_core(agent)}"] * bool(agent),
    )


KIND = Kind(
    "template-renders",
    "Templates are rendered again and again",
    {
        "changes": "Consul keeps reporting changes.",
        "loop": "Consul reports none, and this release of Nomad is known to render in a loop.",
        "unknown": "Consul reports none, so the changes may come from Nomad or Vault.",
    },
    (RENDERS,),
    rule,
    needs=(metrics.TEMPLATE_RENDERS,),
    each_job=True,
    follows=("consul-polling",),
)
