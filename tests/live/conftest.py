import pytest

from tests.lab.sandbox import Lab
from tests.lab.scenario import Scenario


@pytest.fixture(scope="session")
def demo():
    """The demo's five loads, started once. Tests that use it run last, and leave the loads running."""
    with Lab() as lab:
        yield Scenario(lab, finished_allocations=30)
