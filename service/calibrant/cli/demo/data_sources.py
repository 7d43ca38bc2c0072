"""The demo's two sources of predictions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from river import datasets, stats, time_series
from scipy.special import expit

type Row = dict[str, Any]


class PumpFleet:
    """Simulated pumps, each with a fault classifier.

    Attributes:
        gains: For each pump, the ratio of its reported logits to the true ones; 1 is calibrated.
    """

    def __init__(self, pump_count: int, seed: int = 7) -> None:
        self.gains = {f"pump-{number:02}": 1.0 for number in range(1, pump_count + 1)}
        self._rng = np.random.default_rng(seed)

    def generate_rows(self, rows_per_pump: int, start_time: float, end_time: float) -> list[Row]:
        """Return labelled predictions with evenly spaced `ts` in [start_time, end_time)."""
        shape = (rows_per_pump, len(self.gains))
        true_logits = self._rng.normal(-1, 2.5, shape)
        outcomes = self._rng.random(shape) < expit(true_logits)
        logits = true_logits * list(self.gains.values())
        return [
            {"ts": time, "source": pump, "logit": logit, "outcome": outcome}
            for time, logit_row, outcome_row in zip(
                np.linspace(start_time, end_time, rows_per_pump, endpoint=False).tolist(),
                logits.tolist(),
                outcomes.tolist(),
                strict=True,
            )
            for pump, logit, outcome in zip(self.gains, logit_row, outcome_row, strict=True)
        ]


def forecast_water_flow() -> Iterator[Row]:
    """Yield one-hour-ahead Gaussian forecasts of a real pipeline's flow, from an online model.

    The readings ship with river, to which Tecnojest s.r.l. donated them.
    """
    model = time_series.HoltWinters(alpha=0.9)
    error_variance = stats.EWVar(fading_factor=0.05)
    for hour, (reading, flow) in enumerate(datasets.WaterFlow()):
        # The model needs 2 readings to initialise, and the variance warms up for the first day.
        if hour >= 2:
            mean = model.forecast(horizon=1)[0]
            if hour >= 24:
                std = error_variance.get() ** 0.5
                yield {"ts": reading["Time"].timestamp(), "mean": mean, "std": std, "outcome": flow}
            error_variance.update(flow - mean)
        model.learn_one(flow)
