"""Every case, on the windows that test_staged.py recorded on real Nomad."""

import random
from functools import cache

import pytest

from allocscope.commands.diagnosis import as_json, as_lines
from allocscope.findings.kinds import KINDS
from allocscope.findings.verdict import RULE_FAILED, judge
from tests.casebook import book

ROUNDS = 10


@cache
def replay(name):
    case = book.CASES[name]
    return book.verify(case, book.recorded(case.SCENE, "troubled"), book.recorded(case.SCENE, "mended"))


@pytest.mark.parametrize("name", book.CASES)
def test_case(name):
    replay(name)


def test_every_kind_has_a_case_in_which_its_remedy_ends_it():
    assert set().union(*map(replay, book.CASES)) == set(KINDS)


@pytest.mark.parametrize("scene", book.SCENE_NAMES)
def test_each_cause_is_declared_and_the_text_fits_a_terminal(scene, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    window = book.window_of(book.recorded(scene, "troubled"))
    verdict = judge(window)
    for kind, finding in verdict.findings.items():
        assert finding.cause in KINDS[kind].causes
        victims = {member[:4] for party in finding.victims for member in party.members}
        assert not victims & {member[:4] for party in finding.culprits for member in party.members}
    for every_culprit in (False, True):
        assert max(map(len, as_lines(window, verdict, every_culprit=every_culprit))) <= 80


@pytest.mark.parametrize("scene", book.SCENE_NAMES)
def test_no_rule_fails_on_a_window_with_gaps_or_senseless_figures(scene):
    chance = random.Random(scene)
    samples = [each._replace(series=dict(each.series)) for each in book.recorded(scene, "troubled")]
    names = sorted(samples[-1].series)
    for _ in range(ROUNDS):
        missing, altered = chance.sample(names, 25), chance.sample(names, 25)

        def damaged(name, series, altered=altered):
            if name not in altered or name == "process_start_time_seconds":
                return series
            return {text: value * chance.choice([0, 1, 1, -1, 10**6]) for text, value in series.items()}

        window = book.window_of(
            [
                each._replace(
                    series={
                        name: damaged(name, series)
                        for name, series in each.series.items()
                        if name not in missing
                    }
                )
                for each in samples[: chance.randint(2, len(samples))]
            ]
        )
        verdict = judge(window)
        assert RULE_FAILED not in verdict.unknown.values(), verdict.unknown
        assert list(as_lines(window, verdict, every_culprit=False)) and as_json(window, verdict)
