"""The dashboards' uids, which never change, and the links from one to the next."""

from grafana_foundation_sdk.builders.dashboard import DashboardLink
from grafana_foundation_sdk.models.dashboard import DashboardLinkType

FLEET_UID = "allocscope-fleet"
NODE_UID = "allocscope-node"
JOB_UID = "allocscope-job"
_KEPT = "${datasource:queryparam}&${cluster:queryparam}"


def cell(label: str) -> str:
    """A label of the clicked row. Left to itself, Grafana would not encode `&`, `#` or `+`."""
    return f"${{__data.fields.{label}:percentencode}}"


def line(label: str) -> str:
    """A label of the clicked line of a graph."""
    return f"${{__field.labels.{label}:percentencode}}"


def to(title: str, uid: str, **variables: str) -> DashboardLink:
    parameters = [_KEPT, *(f"var-{name}={value}" for name, value in variables.items())]
    # Grafana decodes a whole link, names included, unless it holds a bare percent sign.
    url = f"/d/{uid}?{'&'.join(parameters)}&${{__url_time_range}}#%"
    return DashboardLink(title).type(DashboardLinkType.LINK).url(url)


ROW_TO_NODE = to("Open this node", NODE_UID, node=cell("instance"))
LINE_TO_NODE = to("Open this node", NODE_UID, node=line("instance"))
ROW_TO_JOB = to("Open this job", JOB_UID, namespace=cell("namespace"), nomad_job=cell("nomad_job"))


def menu(own_uid: str) -> list[DashboardLink]:
    """The buttons at the top of a dashboard."""
    return [
        DashboardLink(title)
        .type(DashboardLinkType.LINK)
        .url(f"/d/{uid}?{_KEPT}")
        .icon("dashboard")
        .keep_time(True)
        for title, uid in (("Fleet", FLEET_UID), ("Node", NODE_UID), ("Job", JOB_UID))
        if uid != own_uid
    ]
