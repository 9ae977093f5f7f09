"""The dashboards' variables, and how a query matches them."""

from grafana_foundation_sdk.builders.dashboard import DatasourceVariable, QueryVariable
from grafana_foundation_sdk.models.common import DataSourceRef
from grafana_foundation_sdk.models.dashboard import VariableOption, VariableRefresh, VariableSort

from allocscope.model import metrics
from dashboards.promql import TASK, Scope

DATASOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")


def matches(label: str, variable: str) -> str:
    """Grafana's default escaping differs between releases and lets quotes through.

    Its regex format does not differ, and within backticks PromQL takes quotes and backslashes as they are.
    """
    return f"{label}=~`${{{variable}:regex}}`"


NODES = matches("instance", "node")
JOBS = (matches("namespace", "namespace"), matches("nomad_job", "nomad_job"))


def datasource() -> DatasourceVariable:
    return DatasourceVariable("datasource").label("Data source").type("prometheus")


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
    return choice("node", "Node", f"label_values({Scope().plain(metrics.BUILD_INFO)}, instance)")


def namespace() -> QueryVariable:
    return choice(
        "namespace", "Namespace", f"label_values({Scope().job(metrics.CPU_SECONDS, TASK)}, namespace)"
    )


def nomad_job() -> QueryVariable:
    # Nomad allows only letters, digits and dashes in a namespace, so the default escaping will do.
    jobs = Scope().job(metrics.CPU_SECONDS, TASK, 'namespace=~"$namespace"')
    # A backtick is the one character that `matches` cannot carry.
    return choice("nomad_job", "Job", f"label_values({jobs}, nomad_job)").regex("/^[^`]*$/")
