"""Tells this Nomad's allocations from those of other clusters whose series are in the same store."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from allocscope.errors import UserError
from allocscope.report.cluster import Cluster, host_key
from allocscope.report.index import Found

# The usual names of target labels that tell clusters apart.
_CLUSTER_LABEL = re.compile(
    r"(?:^|_)(?:cluster|region|env|environment|datacenter|dc|site|stage|tenant)(?:_|$)"
)
# One cluster may well have several of these.
_PART_OF_ONE = re.compile("datacenter|dc|site|tenant")


def on_our_nodes(found: Mapping[str, Found], cluster: Cluster) -> set[str]:
    """The others are on nodes that have left, or on another cluster's."""
    certain = _certain(found, cluster)
    instances = {found[alloc_id].instance for alloc_id in certain} - {""}
    return certain | {
        alloc_id
        for alloc_id, entry in found.items()
        if entry.instance in instances or host_key(entry.host) in cluster.hosts
    }


def labelled_as_foreign(found: Mapping[str, Found], cluster: Cluster) -> dict[str, tuple[str, str]]:
    """Allocations with a label such as cluster="b" that none of this Nomad's has, each with that label."""
    certain = _certain(found, cluster)
    # Two clusters may use the same host names, so a name counts only where no id speaks for that host.
    hosts = {found[alloc_id].host for alloc_id in certain}
    by_name = [found[each] for each in on_our_nodes(found, cluster) if found[each].host not in hosts]
    ours = _values(found[alloc_id] for alloc_id in certain)
    for name, values in _values(by_name).items():
        if not certain or _PART_OF_ONE.search(name):
            ours[name] |= values
    if not certain:
        _refuse_mixtures(by_name or found.values(), by_host=bool(by_name))
    foreign = {}
    for alloc_id in found.keys() - certain:
        for name, values in sorted(_values([found[alloc_id]]).items()):
            if name in ours and not values & ours[name]:
                foreign[alloc_id] = name, min(values)
    return foreign


def _certain(found: Mapping[str, Found], cluster: Cluster) -> set[str]:
    return {
        each for each, entry in found.items() if each in cluster.allocations or entry.node_id in cluster.nodes
    }


def _values(entries: Iterable[Found]) -> dict[str, set[str]]:
    values = defaultdict(set)
    for target in {target for entry in entries for target in entry.targets}:
        for name, value in target:
            if _CLUSTER_LABEL.search(name) and not name.startswith("meta_"):
                values[name].add(value)
    return values


def _refuse_mixtures(entries: Iterable[Found], by_host: bool) -> None:
    """Where the series of one job come from two clusters, and no id tells which is this one."""
    by_job = defaultdict(list)
    for entry in entries:
        by_job[entry.key, entry.host if by_host else ""].append(entry)
    for (key, _), some in by_job.items():
        for name, values in sorted(_values(some).items()):
            if key and len(values) > 1 and not _PART_OF_ONE.search(name):
                raise UserError(
                    f"Prometheus has job {key.job} from several clusters,"
                    f" with {name} {' and '.join(sorted(values))}",
                    f"name this one with --prometheus-label {name}=VALUE",
                )
