"""Coverage alerts where outcomes often equal a bound of the interval."""

import numpy as np
import pytest

from tests.support.engine import MonitorDriver


@pytest.mark.parametrize(
    ("bounds", "directions"),
    [((0, 5), []), ((1, 3), ["overconfident"]), ((-1, 9), ["underconfident"])],
)
def test_outcomes_on_a_bound_count_against_neither_direction(bounds, directions):
    driver, (lower, upper) = MonitorDriver(), bounds
    counts = np.random.default_rng(0).poisson(2, 20_000).tolist()
    driver.post_rows([{"q_0.05": lower, "q_0.95": upper, "outcome": y} for y in counts])
    assert [alert["direction"] for alert in driver.report["alerts"]] == directions
