"""Simulated forecasts of a number, and the imperfections that real models give them."""

import numpy as np
from scipy.special import ndtri

TASKS = ("interval", "quantile", "gaussian")


def simulate_forecasts(task, row_count, error_scale=1.0, seed=0):
    """Return columns with outcomes. They are calibrated at 90% if `error_scale` is 1."""
    rng = np.random.default_rng(seed)
    mean, std = rng.uniform(200, 800, row_count), rng.uniform(20, 60, row_count)
    lower, upper = mean + ndtri([[0.05], [0.95]]) * std
    columns = {
        "interval": {"lower": lower, "upper": upper},
        "quantile": {"q_0.05": lower, "q_0.5": mean, "q_0.95": upper},
        "gaussian": {"mean": mean, "std": std},
    }[task]
    return columns | {"outcome": mean + error_scale * std * rng.normal(size=row_count)}


def set_to_zero(columns, mask):
    """Return `columns` with the forecast and the outcome 0 in `mask`, as solar power at night."""
    return {name: np.where(mask, 0.0, column) for name, column in columns.items()}


def remove_bounds(columns, lower_mask, upper_mask):
    """Return interval or quantile `columns` with infinite outer bounds in the masks."""
    lower, *_, upper = (name for name in columns if name != "outcome")
    return columns | {
        lower: np.where(lower_mask, -np.inf, columns[lower]),
        upper: np.where(upper_mask, np.inf, columns[upper]),
    }


def get_bounds(answers):
    """Return the answers' lower and upper bounds, with infinity for None."""
    lower, upper = np.array([(each["lower"], each["upper"]) for each in answers], float).T
    return np.where(np.isnan(lower), -np.inf, lower), np.where(np.isnan(upper), np.inf, upper)


def compute_issued_coverage(answers, outcome):
    """Return the coverage of the intervals that have a finite bound."""
    lower, upper = get_bounds(answers)
    return ((lower <= outcome) & (outcome <= upper))[np.isfinite(lower) | np.isfinite(upper)].mean()
