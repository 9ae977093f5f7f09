"""template-renders."""

from allocscope.findings.finding import Advice, Finding, who
from allocscope.findings.kind import Inquiry, Kind, Limit
from allocscope.findings.readings import as_tasks, new_allocations, of_a_core
from allocscope.findings.versions import client_has, client_lacks, spelled
from allocscope.model import metrics
from allocscope.model.units import count, number
from allocscope.model.window import Window

RENDERS = Limit("renders", 1, "templates a second that the agent renders for one job")

# Fewer are one change that reached a task with many templates. A new allocation renders them all, too.
_LEAST_RENDERS = 20
_FIRST_RENDERS = 50
_LOOP_FIXED = (1, 9, 7)
_TEMPLATE_ROUTES = ("/v1/kv/", "/v1/health/", "/v1/catalog/", "opaque")
_STEADIER = 'Give the templates a wait block, such as min = "10s", or have them read fewer and steadier keys.'


def _answers(window: Window) -> float | None:
    """How often Consul told the agent of something that templates watch."""
    if window.unknown(metrics.CONSUL_REQUESTS):
        return None
    routes = window.increase(metrics.CONSUL_REQUESTS, node=True).where(role="agent").by("route")
    encrypted = window.increase(metrics.CONSUL_TLS_EXCHANGES, node=True).where(role="agent").total()
    return encrypted + sum(n for route, n in routes.items() if route.startswith(_TEMPLATE_ROUTES))


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    limit = max(_LEAST_RENDERS, inquiry.limit(RENDERS) * window.seconds)
    if window.increase(metrics.TEMPLATE_RENDERS, node=True).total() < limit:
        return None
    new = new_allocations(window)
    renders = as_tasks(window.increase(metrics.TEMPLATE_RENDERS).by_owner())
    renders = {task: n for task, n in renders.items() if task.alloc_id not in new or n > _FIRST_RENDERS}
    # One change reaches every allocation of a job, so each must have rendered several times.
    renders = inquiry.reaching(inquiry.heeded({task: n for task, n in renders.items() if n >= 5}), limit)
    if not renders:
        return None
    total, answers = sum(renders.values()), _answers(window)
    if answers is not None and answers >= total / _FIRST_RENDERS and answers >= window.seconds / 10:
        cause, advice = "changes", Advice("What the templates read from Consul keeps changing.", _STEADIER)
    elif client_has(window, (1, 5, 0)) and client_lacks(window, _LOOP_FIXED):
        cause = "loop"
        advice = Advice(
            f"No change in Consul accounts for this. {spelled(window.nomad_versions[0])} has a bug by which"
            " a task"
            " with several templates renders them for ever after one change, and this is probably it.",
            "Upgrade the client to Nomad 1.9.7 or later. Until then, merge the task's templates into fewer,"
            " and replace the allocation with 'nomad alloc stop'.",
        )
    else:
        cause = "unknown"
        advice = Advice(
            "No change in Consul accounts for this. Possibly the templates read Nomad variables, Nomad"
            " services or Vault secrets that keep changing.",
            _STEADIER,
        )
    culprits = inquiry.rank(renders, lambda of: count(of(renders), "render"))
    agent = window.rate(metrics.CPU_SECONDS, node=True).where(role="agent").total()
    return Finding(
        "warning",
        cause,
        total / limit,
        f"{who(culprits)} makes Nomad render its templates again and again.",
        f"The agent renders {number(total / window.seconds)} templates a second for"
        f" {count(len(renders), 'task')}.",
        [advice],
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
    needs=(metrics.HOST_CORES, metrics.TEMPLATE_RENDERS),
    each_job=True,
    follows=("consul-polling",),
)
