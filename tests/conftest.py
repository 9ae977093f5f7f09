import os
import time

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.lab")

from tests.lab.browser import launched  # noqa: E402
from tests.lab.sandbox import Lab, held_lock  # noqa: E402
from tests.lab.support import IN_GUEST, SLOWDOWN, Unavailable  # noqa: E402

SKIPS_FORBIDDEN = bool(os.environ.get("CI") or os.environ.get("ALLOCSCOPE_REQUIRE_LIVE"))
TURN = pytest.StashKey()
TURN_SECONDS = 60

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("quick")


@pytest.fixture
def lab():
    with Lab() as lab:
        yield lab


@pytest.fixture(scope="module")
def module_lab():
    with Lab() as lab:
        yield lab


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


def pytest_addoption(parser):
    parser.addoption("--regenerate", action="store_true", help="write the files that tests compare with anew")


def pytest_collection_modifyitems(config, items):
    for item in items:
        marker = item.get_closest_marker("timeout")
        seconds = marker.args[0] if marker else float(config.getini("timeout"))
        item.add_marker(pytest.mark.timeout(seconds * SLOWDOWN), append=False)
    # The demo's cluster lives until the session ends, and other tests' probes would see it.
    items.sort(key=lambda item: "demo" in item.fixturenames)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item, nextitem):
    """Keep the machine lock from one test to the next for a while, rather than queue again for each."""
    lock = held_lock()
    wanted = nextitem and not {"lab", "module_lab", "demo"}.isdisjoint(nextitem.fixturenames)
    item.config.stash[TURN] = (
        lock if lock and wanted and time.monotonic() - lock.taken_at < TURN_SECONDS else None
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(Unavailable) and not SKIPS_FORBIDDEN:
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1] + 1, str(call.excinfo.value))
    elif report.skipped and IN_GUEST:
        report.outcome = "failed"
        report.longrepr = f"{call.excinfo.value}: list it in tests/vm/live.py rather than skip it"
    elif report.failed:
        labs = [value for value in item.funcargs.values() if isinstance(value, Lab)]
        for service in (service for lab in labs if lab.directory.exists() for service in lab.services):
            report.sections.append((f"end of {service.log_path.name}", service.log()[-1500:]))
    return report
