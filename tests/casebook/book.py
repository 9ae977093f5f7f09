"""The cases, by the scene in which they are staged, and their recorded windows.

A case is a module in cases/ with:
    SCENE            its name in scenes.py. Cases that share one are staged together.
    stage(scene)     brings the trouble about, unless another case of the scene does.
    expect(answer)   asserts what `diagnose --json` must say.
    during(scene)    optionally, what happens once inside the window.
    awaits(window)   optionally, whether the window holds what only time brings. It goes on until it does.
    mend(scene)      optionally, applies the remedy. What `expect` found must then be gone.
"""

import importlib
import pkgutil
from functools import cache
from pathlib import Path

from allocscope.commands.diagnosis import as_json
from allocscope.findings.verdict import judge
from allocscope.history.reading import Column, Reading
from allocscope.history.segment import Segment
from allocscope.history.stored_form import VERSION
from allocscope.history.writer import as_segment
from allocscope.model.labels import label_text
from allocscope.model.sample import labels_of
from tests.casebook.scenes import window_of

DIRECTORY = Path(__file__).parent
CASES = {
    each.name: importlib.import_module(f"tests.casebook.cases.{each.name}")
    for each in pkgutil.iter_modules([DIRECTORY / "cases"])
}
SCENE_NAMES = sorted({case.SCENE for case in CASES.values()})


class Answer:
    """What `diagnose --json` says of a window."""

    def __init__(self, samples):
        self.window = window = window_of(samples)
        self.document = as_json(window, judge(window))
        self.findings = {finding["kind"]: finding for finding in self.document["findings"]}
        self.found = []

    def named(self, kind, among="culprits"):
        """Jobs, or else processes or roles, in their order."""
        owners = self.findings.get(kind, {}).get(among, [])
        return list(dict.fromkeys(each["nomad_job"] or each["process"] or each["role"] for each in owners))

    def finds(self, kind, name, among="culprits", *, first=True, cause="", remedy="", **fields):
        """Asserts a finding that names `name`, with these words in its cause and remedy. Returns it."""
        assert kind in self.findings, f"no {kind}, only {list(self.findings)}; {self.document['unknown']}"
        finding, named = self.findings[kind], self.named(kind, among)
        assert name in (named[:1] if first else named), finding
        assert cause in finding["cause"] and remedy in finding["remedy"], finding
        assert {key: finding[key] for key in fields} == fields
        self.found.append((kind, name, among))
        return finding

    def warnings(self):
        return {kind: each["headline"] for kind, each in self.findings.items() if each["severity"] != "info"}


def verify(case, troubled, mended):
    """Returns the kinds that were found, and that the remedy ended."""
    answer = Answer(troubled)
    case.expect(answer)
    if hasattr(case, "mend"):
        after = Answer(mended)
        assert answer.found
        for kind, name, among in answer.found:
            assert name not in after.named(kind, among), f"after the remedy: {after.findings[kind]}"
            assert kind not in {each["kind"] for each in after.document["unknown"]}
        return {kind for kind, _, _ in answer.found}
    return set()


def _paths(scene, part):
    """At most one, in the format of the day on which it was recorded."""
    return list((DIRECTORY / "recordings").glob(f"{scene}.{part}.v*"))


def record(scene, part, samples):
    data = as_segment(list(_readings(samples)))
    for path in _paths(scene, part):
        path.unlink()
    (DIRECTORY / "recordings" / f"{scene}.{part}.v{VERSION}").write_bytes(data)


@cache
def recorded(scene, part):
    for path in _paths(scene, part):
        return [reading.sample() for reading in Segment(path.read_bytes(), int(path.suffix[2:]))]
    return None


def _readings(samples):
    """Whatever else ran on the recording machine keeps its figures, under a number instead of its name."""
    numbers = {}

    def renamed(text):
        labels = dict(labels_of(text))
        if labels.get("process") in (None, "", "kernel", "other", "remote"):
            return text.encode()
        labels["process"] = f"process-{numbers.setdefault(labels['process'], len(numbers))}"
        return label_text(labels, labels.values())

    for sample in samples:
        columns = {
            name: Column(list(map(renamed, series)), [round(1000 * each) for each in series.values()], 1000)
            for name, series in sample.series.items()
            if not name.endswith(("_bucket", "_kernel_info"))
        }
        yield Reading(sample.time, sample.steady_time, columns)
