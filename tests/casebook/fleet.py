"""The recorded troubles as a fleet in a Prometheus: each scene is a node that goes on as in its window."""

from allocscope.findings.tuning import Tuning
from allocscope.findings.watch import Watch
from allocscope.model import metrics
from allocscope.model.labels import label_text
from tests.casebook import book
from tests.lab.made_up_fleet import END, INTERVAL

# The tables' rates cover five minutes.
SECONDS = 360


def _verdict(samples):
    """The series that the agent would serve for this window."""
    watch = Watch(Tuning({}, frozenset()), "", 0)
    watch.judge(lambda seconds: book.window_of(samples), 0)
    rows = watch.rows()
    return {
        metrics.PREFIX + metric.name: {label_text(metric.labels, key).decode(): 1 for key in rows[metric]}
        for metric in (metrics.FINDING, metrics.FINDING_UNKNOWN)
    }


def history():
    """OpenMetrics lines. A gauge keeps its last value, and a counter its rate."""
    for scene in book.SCENE_NAMES:
        first, *_, last = samples = book.recorded(scene, "troubled")
        for name, series in {**last.series, **_verdict(samples), "up": {"": 1}}.items():
            for labels, value in series.items():
                gain = value - first.series.get(name, {}).get(labels, 0) if name.endswith("_total") else 0
                rate = max(gain, 0) / (last.time - first.time)
                selector = f'job="allocscope",instance="{scene}",{labels}'.rstrip(",")
                for passed in range(0, SECONDS + 1, INTERVAL):
                    yield f"{name}{{{selector}}} {value + rate * passed} {END - SECONDS + passed}\n"
