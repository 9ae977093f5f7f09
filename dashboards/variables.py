"""The dashboards' variables, and how a query matches them."""

from grafana_foundation_sdk.builders.dashboard import DatasourceVariable, QueryVariable
from grafana_foundation_sdk.models.common import DataSourceRef
from grafana_foundation_sdk.models.dashboard import (
    VariableHide,
    VariableOption,
    VariableRefresh,
    VariableSort,
)

from allocscope.model import metrics
from dashboards.promql import CLUSTER_LABELS, Scope, labelled

DATASOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
# Whichever job a table can link to has one of these, even if none of its tasks runs.
NAMING_JOBS = (metrics.CPU_SECONDS, metrics.CPU_RESERVED, metrics.NODE_UPDATE_EVALS, metrics.FINDING)


def matches(label: str, variable: str) -> str:
    """Grafana's default escaping differs between releases and lets quotes through.

    Its regex format does not differ, and within backticks PromQL takes quotes and backslashes as they are.
    """
    return f"{label}=~`${{{variable}:regex}}`"


CLUSTER = matches("$cluster_label", "cluster")
NODES = (matches("instance", "node"), CLUSTER)
JOBS = (matches("namespace", "namespace"), matches("nomad_job", "nomad_job"))


def datasource() -> DatasourceVariable:
    default = VariableOption(text="default", value="default")
    return DatasourceVariable("datasource").label("Data source").type("prometheus").current(default)


def choice(name: str, label: str, query: str) -> QueryVariable:
    return (
        QueryVariable(name)
        .label(label)
        .datasource(DATASOURCE)
        .query(query)
        .definition(query)
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.ALPHABETICAL_ASC)
    )


def several(variable: QueryVariable) -> QueryVariable:
    """Lets the user pick many values. All, the default, stands for the listed ones."""
    return variable.multi(True).include_all(True).current(VariableOption(text="All", value="$__all"))


def any_of(variable: QueryVariable) -> QueryVariable:
    """Like `several`, but All matches everything, and so stays short however long the list is."""
    return several(variable).all_value(".*")


def node() -> QueryVariable:
    return choice("node", "Node", f"label_values({Scope((CLUSTER,)).plain(metrics.BUILD_INFO)}, instance)")


def _of_jobs(label: str, *matchers: str) -> str:
    names = "|".join(Scope().job(metric) for metric in NAMING_JOBS)
    series = Scope().series("", f'__name__=~"{names}"', *matchers)
    return f"label_values({series}, {label})"


def namespace() -> QueryVariable:
    return choice("namespace", "Namespace", _of_jobs("namespace"))


def nomad_job() -> QueryVariable:
    # Nomad allows only letters, digits and dashes in a namespace, so the default escaping will do.
    jobs = _of_jobs("nomad_job", 'namespace=~"$namespace"')
    # A backtick is the one character that `matches` cannot carry.
    return choice("nomad_job", "Job", jobs).regex("/^[^`]*$/")


def cluster() -> list[QueryVariable]:
    """A picker, and a hidden variable that finds the label by which this store tells clusters apart."""
    targets = Scope().plain(metrics.BUILD_INFO)
    candidates = [labelled(f"count(group by ({name}) ({targets})) > 1", name=name) for name in CLUSTER_LABELS]
    first = " or on () ".join([*candidates, labelled("vector(1)", name=CLUSTER_LABELS[0])])
    label = choice("cluster_label", "Cluster label", f"query_result({first})").regex('/name="(.*)"/')
    return [
        label.hide(VariableHide.HIDE_VARIABLE),
        any_of(choice("cluster", "Cluster", f"label_values({targets}, $cluster_label)")),
    ]
