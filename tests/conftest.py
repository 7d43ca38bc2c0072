import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def require_program():
    """A function that returns the path of an external program, or skips the test without it."""

    def find_program(program):
        return shutil.which(program) or pytest.skip(f"{program} is not installed")

    return find_program


def pytest_sessionfinish(session):
    """Fail on any skip if `CALIBRANT_TESTS_MUST_RUN` is set, as in CI, which has every program."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CALIBRANT_TESTS_MUST_RUN") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
