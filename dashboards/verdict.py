"""What each dashboard opens with: the verdict, what is wrong and who does it, and what is unknown."""

from collections.abc import Iterator, Sequence

from allocscope.model import metrics
from allocscope.model.owner import Job
from dashboards.panels import COUNT, RANGE, Column, Panel, Words, banner, listing
from dashboards.promql import JOB, TARGET, Scope, copied

_HEALTHY, _INFO, _UNKNOWN, _NEARBY, _SILENT, _WARNING, _CRITICAL = range(7)
WORDS: Words = {
    str(_HEALTHY): ("Healthy", "green"),
    str(_INFO): ("No harm; see notes", "blue"),
    str(_UNKNOWN): ("Partly unknown", "purple"),
    str(_NEARBY): ("Trouble on its nodes", "yellow"),
    str(_SILENT): ("A node is silent", "semi-dark-purple"),
    str(_WARNING): ("Warning", "orange"),
    str(_CRITICAL): ("Critical", "red"),
}
_RANKS = {"critical": _CRITICAL, "warning": _WARNING, "info": _INFO}
_SEVERITIES: Words = {severity: (severity, WORDS[str(rank)][1]) for severity, rank in _RANKS.items()}
HARM = 'severity=~"critical|warning"'
# Prometheus renames one of these if the target has a label of the same name.
_OURS = ("role", "namespace", "nomad_job", "task_group", "alloc_id", "task", "process")


def ranked(scope: Scope, by: str, *matchers: str) -> str:
    """The findings, each with a number that is higher the graver it is."""

    def of(severity: str) -> str:
        findings = scope.plain(metrics.FINDING, f'severity="{severity}"', *matchers)
        return f"{_RANKS[severity]} * group by ({by}) ({findings})"

    return " or ".join(map(of, _RANKS))


def _silent(scope: Scope) -> str:
    build = scope.plain(metrics.BUILD_INFO)
    answering = f"{build} unless on ({TARGET}) {scope.series('up')} == 0"
    return f"(last_over_time({RANGE.over(build)}) unless on ({TARGET}) ({answering}))"


def gap(expression: str, sentence: str, label: str = "") -> str:
    """A row of what is unknown. $1 in the sentence stands for the value of `label`."""
    return f'label_replace({expression}, "what", "{sentence}", "{label}", "(.*)")'


def _gaps(scope: Scope) -> Iterator[str]:
    """The gravest kind comes first."""
    build, every_job = scope.plain(metrics.BUILD_INFO), Scope(scope.targets)
    yield gap(_silent(scope), "Everything: allocscope has stopped answering.")
    for label in _OURS:
        select = every_job.job if label in Job._fields else scope.node if label == "role" else scope.plain
        yield gap(
            select(metrics.CPU_SECONDS, f'exported_{label}!=""'),
            f"Who does what: the target's label {label} hides ours. Scrape with honor_labels: true.",
        )
    yield gap(
        f"count by ({TARGET}) (group without (version, python_version) ({build})) > 1",
        "Which node this is: several targets have this name. Choose its cluster.",
    )
    yield gap(
        f"{build} unless on ({TARGET}) {judging(scope)}",
        "All findings: this allocscope is too old to judge. Upgrade it.",
    )
    yield gap(f"{scope.plain(metrics.PROBE_UP)} == 0", "The $1 probe is down. Run allocscope check.", "probe")
    yield gap(
        f"{scope.node(metrics.TASK_UNMEASURED)} > 0", "Some tasks are not measured. Run allocscope check."
    )
    yield gap(scope.plain(metrics.FINDING_UNKNOWN), "$1 cannot be judged. Run allocscope diagnose.", "kind")


def judging(scope: Scope) -> str:
    """The targets that serve findings, as those of 0.1.0 do not."""
    return scope.plain(metrics.PROBE_READ_SECONDS)


def unknown_nodes(scope: Scope) -> str:
    return " or ".join(f"group by (instance) ({each})" for each in _gaps(scope))


def of_nodes(scope: Scope, *of_job: str) -> str:
    """Each node's verdict, as a key of WORDS. With `of_job`, only that job's findings count in full."""
    harm = ranked(scope, "instance", HARM, *of_job)
    nearby = [f"{_NEARBY} * group by (instance) ({scope.plain(metrics.FINDING, HARM)})"] if of_job else []
    rest = (
        f"{_UNKNOWN} * ({unknown_nodes(scope)})",
        ranked(scope, "instance", *of_job),
        f"{_HEALTHY} * group by (instance) ({scope.plain(metrics.BUILD_INFO)})",
    )
    return "\nor ".join((harm, f"{_SILENT} * group by (instance) {_silent(scope)}", *nearby, *rest))


def headline(scope: Scope, *of_job: str) -> Panel:
    description = "The worst that allocscope found at the end of the time range. Only harm is a warning."
    return banner("Verdict", description, f"max({of_nodes(scope, *of_job)})", WORDS)


def wrong(
    scope: Scope,
    *matchers: str,
    leading: Sequence[str] = (),
    hidden: Sequence[str] = (),
    title: str = "What is wrong, and who does it",
) -> Panel:
    """Harm that matches `leading` comes before all else."""
    labels = f"severity, kind, cause, instance, {JOB}"
    findings = ranked(scope, f"{labels}, role, process", *matchers)
    if leading:
        findings = (
            f"{_CRITICAL} + ({ranked(scope, f'{labels}, role, process', HARM, *leading)}) or {findings}"
        )
    who = copied(copied(findings, "role", "who"), "process", "who")
    return listing(
        title,
        "Each finding with its leading culprits. The runbook and `allocscope diagnose` give the remedy.",
        f"{labels}, who",
        Column("", COUNT, f"max by ({labels}, who) ({who})"),
        width=15,
        height=6,
        empty="No finding",
        words={"severity": _SEVERITIES},
        hidden=hidden,
    )


def unknown(scope: Scope, *further: str, hidden: Sequence[str] = ()) -> Panel:
    never_seen = f"absent(group(last_over_time({RANGE.over(scope.plain(metrics.BUILD_INFO))})))"
    gaps = [
        gap(never_seen, "Everything: no allocscope was scraped for this choice."),
        *further,
        *_gaps(scope),
    ]
    ordered = (f"{len(gaps) - index} * group by (instance, what) ({each})" for index, each in enumerate(gaps))
    return listing(
        "What is unknown",
        "What is listed here is missing from every panel, and may hide a trouble.",
        "instance, what",
        Column("", COUNT, "\nor ".join(ordered)),
        width=9,
        height=6,
        empty="Nothing",
        hidden=hidden,
    )
