from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily

from allocscope.model.labels import label_text
from allocscope.model.owner import Owner
from allocscope.model.sample import label_of, labels_of, owner_of, parse
from tests.lab.agent import Scrape
from tests.lab.synthetic import BusyHost

NAMES = ("role", "task", "process")
awkward_text = st.lists(
    st.sampled_from([*'\\"{},= \n\r#n1', "} 1", 'task="', "\x1b", "\u2028"]) | st.text(max_size=3)
).map("".join)
rows = st.dictionaries(
    st.tuples(*[awkward_text] * len(NAMES)), st.floats(allow_nan=False, allow_infinity=False), max_size=5
)


def read(body, name):
    series = parse(body, 0).series.get(name, {})
    return {tuple(labels_of(text)[label] for label in NAMES): float(value) for text, value in series.items()}


@given(rows)
def test_reads_what_prometheus_client_writes(expected):
    class Collector:
        def collect(self):
            family = GaugeMetricFamily("load", "Help with\nload 1", labels=NAMES)
            for labels, value in expected.items():
                family.add_metric(labels, value)
            yield family

    registry = CollectorRegistry()
    registry.register(Collector())
    assert read(generate_latest(registry), "load") == expected


@given(rows)
def test_reads_the_labels_that_the_agent_writes(expected):
    body = b"".join(
        b"load{%b} %r\n" % (label_text(NAMES, labels), value) for labels, value in expected.items()
    )
    assert read(body, "load") == expected


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from(
        [Owner._fields, ("alloc_id", "task"), sorted(Owner._fields), ("alloc_id", "task", "role")]
    ),
    st.lists(awkward_text | st.sampled_from(["task", "x,task=", "x,process="]), min_size=5, max_size=5),
)
def test_one_label_and_the_owner_are_read_as_they_were_written(names, values):
    labels = dict(zip([*names, "subtask"], values, strict=False))
    text = label_text(labels, labels.values()).decode()
    written = [labels.get(name, "") for name in Owner._fields]
    assert [label_of(text, name) for name in Owner._fields] == written
    assert owner_of(text) == (written[0] or "task", *written[1:])


@given(st.binary() | awkward_text.map(lambda text: f"load{{{text}}} 1".encode()))
def test_any_bytes_give_numbers_or_nothing(body):
    for series in parse(body, 0).series.values():
        for text, value in series.items():
            assert float(value) == float(value)
            assert all(isinstance(label, str) for label in labels_of(text).values())


def test_agrees_with_prometheus_client_on_a_whole_scrape():
    body = BusyHost(20).scrape()
    theirs = {
        (sample.name, frozenset(sample.labels.items())): sample.value
        for samples in Scrape(body.decode()).samples.values()
        for sample in samples
    }
    ours = {
        (name, frozenset(labels_of.__wrapped__(text).items())): float(value)
        for name, series in parse(body, 0).series.items()
        for text, value in series.items()
    }
    assert len(ours) > 500
    assert ours == theirs
