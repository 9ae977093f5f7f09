"""The alert rules. The agent judges, so an alert for a finding only selects its kind."""

from collections.abc import Iterator
from typing import NamedTuple, get_args

from allocscope.findings.kind import Kind
from allocscope.findings.kinds import KINDS
from allocscope.model import metrics
from allocscope.model.owner import Role
from dashboards.links import JOB_UID, NODE_UID
from dashboards.promql import TARGET, Lookback, Scope

ALL = Scope()
# How long one event keeps its alert firing.
EVENT_WINDOW = Lookback.of(600)
# A finding that comes and goes within this time counts as lasting. The agent serves an event for as long
# again.
BRIDGE = "5m"


def ours(label: str) -> str:
    """For a template. Where a scrape target has a label of the same name, Prometheus renames ours."""
    return f"(or $labels.exported_{label} $labels.{label})"


ROLES = get_args(Role)
NODE = "{{ $labels.instance }}"
COUNT = '{{ printf "%.0f" $value }}'
CULPRIT = (
    f"{{{{ if {ours('nomad_job')} }}}}job {{{{ {ours('namespace')} }}}}/{{{{ {ours('nomad_job')} }}}}"
    f'{{{{ else if eq {ours("role")} "host" }}}}process {{{{ {ours("process")} }}}}'
    f'{{{{ else if match "^({"|".join(ROLES)})$" {ours("role")} }}}}role {{{{ {ours("role")} }}}}'
    "{{ else }}no single culprit{{ end }}"
)
NODE_PAGE = f"/d/{NODE_UID}?var-node={{{{ urlquery $labels.instance }}}}"
JOB_PAGE = (
    f"{{{{ if {ours('nomad_job')} }}}}/d/{JOB_UID}?var-namespace={{{{ urlquery {ours('namespace')} }}}}"
    f"&var-nomad_job={{{{ urlquery {ours('nomad_job')} }}}}{{{{ else }}}}{NODE_PAGE}{{{{ end }}}}"
)


class Alert(NamedTuple):
    """`kind` is the runbook's section. `cause` tells apart the rules of one kind that is no finding."""

    kind: str
    expression: str
    summary: str
    next_step: str
    cause: str = ""
    duration: str = "10m"
    severity: str = "warning"
    page: str = NODE_PAGE

    @property
    def name(self) -> str:
        return "Allocscope" + self.kind.removeprefix("allocscope-").title().replace("-", "")

    def rule(self, runbook_url: str) -> dict[str, object]:
        labels = {"severity": self.severity, "kind": self.kind, "cause": self.cause}
        annotations = {
            "summary": self.summary,
            "description": self.next_step,
            "runbook_url": f"{runbook_url}#{self.kind}",
            "dashboard": self.page,
        }
        return {
            "alert": self.name,
            "expr": self.expression,
            "for": self.duration,
            "labels": {name: value for name, value in labels.items() if value},
            "annotations": {name: value for name, value in annotations.items() if value},
        }


def of_kind(kind: Kind) -> Iterator[Alert]:
    """One alert for the causes that must last, and one for those that are single events."""
    lasting = [cause for cause in kind.causes if cause not in kind.events]
    for causes, duration in ((lasting, kind.alert_after), (list(kind.events), "0m")):
        if not causes:
            continue
        # A label that is renamed keeps its value, so each matcher needs a second spelling.
        spellings = [[f'{prefix}kind="{kind.name}"'] for prefix in ("", "exported_")]
        if len(causes) < len(kind.causes):
            choice = "|".join(causes)
            spellings = [
                [*each, f'{prefix}cause=~"{choice}"'] for each in spellings for prefix in ("", "exported_")
            ]
        yield Alert(
            kind.name,
            " or ".join(
                f"max_over_time({ALL.plain(metrics.FINDING, *each)}[{BRIDGE}])" for each in spellings
            ),
            f"{kind.title} on {NODE}: {CULPRIT}.",
            "Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.",
            cause=causes[0] if len(causes) == 1 else f"{{{{ {ours('cause')} }}}}",
            duration=duration,
            severity=f"{{{{ {ours('severity')} }}}}",
            page=JOB_PAGE if kind.each_job else NODE_PAGE,
        )


def health() -> Iterator[Alert]:
    yield Alert(
        "probe-down",
        f"min without (hook) ({ALL.plain(metrics.PROBE_UP)}) == 0",
        f"The {{{{ {ours('probe')} }}}} probe on {NODE} is down, so what it measures is unknown.",
        "Run `allocscope check` there, and read allocscope's log.",
    )
    yield Alert(
        "counts-dropped",
        # Now and then the kernel skips a probe on any busy host, mostly for an event that was not ours.
        ALL.events(ALL.plain(metrics.DROPPED, 'table!="hook_runs"'), EVENT_WINDOW),
        f"allocscope on {NODE} dropped {COUNT} entries of its {{{{ {ours('table')} }}}} table.",
        "Figures by job and by allocation may be too low.",
        duration="0m",
    )
    build = ALL.plain(metrics.BUILD_INFO)
    yield Alert(
        "allocscope-down",
        f'up{{job=~".*allocscope.*"}} == 0\nor (up == 0 and on ({TARGET}) last_over_time({build}[1d]))',
        f"Prometheus cannot scrape allocscope on {NODE}.",
        "Check the service, and that --web.listen-address is one that Prometheus can reach.",
        "unreachable",
        duration="5m",
    )
    yield Alert(
        "allocscope-down",
        f"absent({build})",
        "Prometheus scrapes no allocscope at all, so no other allocscope alert can fire.",
        "Check the scrape configuration and its service discovery.",
        "absent",
        page="",
    )


def groups(runbook_url: str) -> list[dict[str, object]]:
    findings = [alert for kind in KINDS.values() for alert in of_kind(kind)]
    return [
        {"name": name, "rules": [alert.rule(runbook_url) for alert in alerts]}
        for name, alerts in (("allocscope-findings", findings), ("allocscope-health", list(health())))
    ]
