"""Replaces every name and id in readings. Each gets the same stand-in throughout, and their order is kept."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from allocscope.history.reading import Reading
from allocscope.model.labels import label_text
from allocscope.model.sample import decoded, labels_of

# Labels whose values are allocscope's own words, numbers or versions. Any other label is taken for a name.
KEPT_LABELS = frozenset(
    {"allocs", "cause", "code", "directory", "driver", "extent", "file", "hook", "job_type", "kind", "le"}
    | {"limit", "method", "metric", "mode", "period", "pid", "port", "probe", "reason", "resource", "role"}
    | {"route", "severity", "source", "state", "table", "value"}
    | {"nomad_version", "python_version", "release", "version"}
)
# The same on every host, and rules read them.
_KEPT_VALUES = {
    "namespace": ("default",),
    "process": ("kernel", "other", "remote"),
    "address": ("127.0.0.1", "::1"),
}
_WORDS = {"nomad_job": "job", "task_group": "group", "node_name": "node"}


def anonymized(readings: Callable[[], Iterable[Reading]]) -> Iterator[Reading]:
    """Goes through the readings twice, since all names must be known before any is numbered."""
    texts: set[bytes] = set()
    seen: dict[str, Sequence[bytes]] = {}
    for reading in readings():
        for name, column in reading.columns.items():
            if column.labels is not seen.get(name):
                seen[name] = column.labels
                texts.update(column.labels)
    replaced = _replacements(texts)
    done: dict[str, tuple[Sequence[bytes], list[bytes]]] = {}
    for reading in readings():
        columns = dict(reading.columns)
        for name, column in columns.items():
            if name not in done or column.labels is not done[name][0]:
                done[name] = column.labels, [replaced[text] for text in column.labels]
            columns[name] = column._replace(labels=done[name][1])
        yield reading._replace(columns=columns)


def _replacements(texts: set[bytes]) -> dict[bytes, bytes]:
    # Even the key of a job's meta is the operator's own word.
    parsed = {
        text: {label: value for label, value in labels_of(plain).items() if not label.startswith("meta_")}
        for text, plain in zip(texts, decoded(texts), strict=True)
    }
    names = defaultdict(set)
    for labels in parsed.values():
        for label, value in labels.items():
            if value and label not in KEPT_LABELS and value not in _KEPT_VALUES.get(label, ()):
                names[label].add(value)
    stand_ins = {
        (label, value): _stand_in(label, number, len(values))
        for label, values in names.items()
        for number, value in enumerate(sorted(values), 1)
    }
    return {
        text: label_text(labels, [stand_ins.get(pair, pair[1]) for pair in labels.items()])
        for text, labels in parsed.items()
    }


def _stand_in(label: str, number: int, total: int) -> str:
    if label.endswith("_id"):
        return f"{number:08x}-0000-0000-0000-000000000000"
    return f"{_WORDS.get(label, label)}-{number:0{len(str(total))}d}"
