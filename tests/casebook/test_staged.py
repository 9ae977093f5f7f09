"""Every case on real Nomad. With --regenerate, this records the windows that test_recorded.py replays."""

import pytest

from tests.casebook import book
from tests.casebook.scenes import SCENES, Scene


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", book.SCENE_NAMES)
def test_scene(lab, request, subtests, name):
    setting = SCENES[name]
    cases = {case_name: case for case_name, case in book.CASES.items() if name == case.SCENE}
    scene = Scene(lab, setting)

    def for_each_case(step):
        for case_name, case in cases.items():
            if hasattr(case, step):
                with subtests.test(f"{step} {case_name}"):
                    getattr(case, step)(scene)

    def is_complete(window):
        return all(case.awaits(window) for case in cases.values() if hasattr(case, "awaits"))

    def watch(part, *arguments):
        samples = scene.watch(*arguments)
        if request.config.getoption("--regenerate"):
            book.record(name, part, samples)
        return samples

    for_each_case("stage")
    troubled, mended = watch("troubled", setting.seconds, lambda: for_each_case("during"), is_complete), None
    if any(hasattr(case, "mend") for case in cases.values()):
        scene.answer = book.Answer(troubled)
        for_each_case("mend")
        mended = watch("mended", setting.mended_seconds)
    for case_name, case in cases.items():
        with subtests.test(case_name):
            book.verify(case, troubled, mended)
    assert "findings probe is down" not in scene.agent.log()
