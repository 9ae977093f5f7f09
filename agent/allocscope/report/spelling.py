"""How a Prometheus spells our labels and Nomad's metrics, and selectors that follow it.

Prometheus puts exported_ before a label whose name the scrape target has too. Nomad puts the node's name into
its gauges' names when use_node_name and disable_hostname are both set. Each may hold for some nodes only.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from allocscope.model import metrics
from allocscope.report.prometheus import Expression, Labels

NOMAD = "nomad_client_allocs_"
# Recording rules have a colon in their names.
ANY_NOMAD = "[^:]*client_allocs_"
_RENAMED = re.compile(r"nomad_(.+)_client_allocs_.*")
_SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$]")
_PLACEHOLDER = re.compile(r"\$(any:)?(\w+)(?:\{([^}]*)\})?")
_BY_ROLE = {metrics.PREFIX + metric.name for metric in metrics.TABLE if "role" in metric.owner_labels}
_BY_ROLE.add(metrics.PREFIX + metrics.PROCESS_INFO.name)
# Nomad renames its gauges only, and this is a counter.
NOMAD_KILLS = NOMAD + "oom_killed"
# For PromQL's on(): the same task, in either spelling.
SAME_ALLOCATION = "alloc_id, exported_alloc_id"
SAME_TASK = f"{SAME_ALLOCATION}, task, exported_task"


def label(labels: Labels, name: str) -> str:
    return labels.get(f"exported_{name}") or labels.get(name, "")


def task_of(labels: Labels) -> tuple[str, str]:
    return label(labels, "alloc_id"), label(labels, "task")


def host_of(labels: Labels) -> str:
    """The node that one of Nomad's own series comes from, as far as the series tells."""
    renamed = _RENAMED.fullmatch(labels.get("__name__", ""))
    return renamed[1] if renamed else label(labels, "host")


def literal(text: str) -> str:
    """JSON's escapes are among PromQL's."""
    return json.dumps(text, ensure_ascii=False)


def selector(metric: str, labels: Mapping[str, str], *more: str) -> str:
    matchers = [f"{name}={literal(value)}" for name, value in labels.items()]
    return f"{metric}{{{','.join([*matchers, *more])}}}"


def any_of(name: str, values: Sequence[str]) -> str:
    # Prometheus looks plain alternatives up in its index. re.escape's `\-` would make it scan instead.
    pattern = "|".join(_SPECIAL.sub(lambda found: "\\" + found[0], value) for value in values)
    return f"{name}=~{literal(pattern)}"


class Spelling(NamedTuple):
    exported_alloc_id: bool = False
    exported_role: bool = False
    renamed: bool = False

    @classmethod
    def of(cls, series: Labels) -> "Spelling":
        name = series.get("__name__", "")
        if not name.startswith(metrics.PREFIX):
            return cls("exported_alloc_id" in series, renamed=not name.startswith(NOMAD))
        # On a metric that has no role of its own, a role is the target's.
        return cls("exported_alloc_id" in series, ("exported_role" if name in _BY_ROLE else "role") in series)

    def select(
        self,
        metric: str,
        labels: Mapping[str, str],
        ids: Sequence[str],
        any_role: bool = False,
        more: str | None = None,
    ) -> str:
        matchers = [more] if more else []
        if metric in _BY_ROLE and not any_role:
            matchers += (
                ['exported_role="task"'] if self.exported_role else ['role="task"', 'exported_role=""']
            )
        if self.renamed and metric.startswith(NOMAD):
            matchers.append(f'__name__=~"{metric.replace(NOMAD, ANY_NOMAD)}"')
            matchers += [f'__name__!="{metric}"'] * (metric != NOMAD_KILLS)
            metric = ""
        if ids:
            matchers.append(any_of("exported_alloc_id" if self.exported_alloc_id else "alloc_id", ids))
        return selector(metric, labels, *matchers)


@dataclass(frozen=True)
class Scope:
    """The series of one environment, in each spelling that they were found in."""

    labels: Mapping[str, str]
    spellings: tuple[Spelling, ...] = (Spelling(),)

    def expression(self, template: str) -> Expression:
        """In the template, `$metric` stands for the tasks' series, and `$any:metric` for any role's.

        Further matchers may follow it in braces.
        """

        def spell(spelling: Spelling, ids: Sequence[str]) -> str:
            return _PLACEHOLDER.sub(
                lambda found: spelling.select(found[2], self.labels, ids, bool(found[1]), found[3]), template
            )

        return lambda ids: " or ".join(dict.fromkeys(f"({spell(each, ids)})" for each in self.spellings))
