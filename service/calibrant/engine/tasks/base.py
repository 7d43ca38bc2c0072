"""The interface of a task."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

from calibrant.engine.calibrate.calibration import Calibration
from calibrant.engine.calibrate.curves import Curve
from calibrant.engine.rows import Layout
from calibrant.engine.units import Forecast
from calibrant.kernels.arrays import Bools, Floats, Int32s, Structs
from calibrant.report import Scores, TaskName
from calibrant.settings import Settings


class Task(ABC):
    """Everything that differs between kinds of prediction.

    Scores are computed from sums over units. A row of sums has `sum_count` columns, and column 0
    is the unit count. The history and the confidence intervals use only the *core* sums, which are
    the first `core_sum_count` columns.
    """

    #: The setting that calibrates this task: "temperature", "scale" or None.
    factor_name: ClassVar[str | None] = None
    #: The types of curve that can calibrate it.
    curve_types: ClassVar[tuple[type[Curve], ...]] = ()
    #: The settings that define the meaning of its rows, and so cannot change once it has data.
    immutable_settings: ClassVar[tuple[str, ...]] = ()
    #: Whether conformal scores use the raw centre and spread, and so remain valid after a deploy.
    #: Set where a calibration only shifts and rescales those, which the thresholds would cancel.
    has_raw_conformal_scores: ClassVar[bool] = False
    #: For numbers, abstention's uncertainty is this multiple of the spread; 2 gives the width.
    uncertainty_factor: ClassVar[float] = 2.0

    class_labels: list[str] | list[int]
    #: The columns of `NumberForecast.quantiles`.
    quantile_levels: tuple[float, ...] = ()
    #: The lower and upper quantile column of the model's own interval, by coverage level.
    intervals: dict[float, tuple[int, int]]
    #: The level, lower column and upper column of the interval nearest the target coverage.
    primary_interval: tuple[float, int, int] | None = None
    sum_count: int
    core_sum_count: int

    def __init__(self, layout: Layout, settings: Settings) -> None:
        """Raise `Invalid` if `settings` conflict with the task."""
        self.layout = layout
        self.name: TaskName = layout.task
        self.class_count = layout.class_count
        self.class_labels, self.intervals = [], {}

    def set_target_coverage(self, coverage: float) -> None:
        """Select the `primary_interval`, which the coverage check and conformal prediction use."""
        if self.intervals:
            nearest = min(self.intervals, key=lambda level: abs(level - coverage))
            self.primary_interval = (nearest, *self.intervals[nearest])

    def get_default_outcome(self, settings: Settings) -> float:
        """Return `outcomes.default` as a class index or a number, or NaN if it is not set."""
        value = settings.outcomes.default
        return math.nan if value is None else self._parse_default_outcome(value)

    @abstractmethod
    def _parse_default_outcome(self, value: bool | int | float | str) -> float: ...

    @abstractmethod
    def compute_forecast(
        self, values: Floats, is_logit: Bools, outcome: Floats, calibration: Calibration
    ) -> Forecast:
        """Apply `calibration` to the raw predictions `values`, with shape (rows, width)."""

    @abstractmethod
    def accumulate_sums(
        self, forecast: Forecast, transitions: Structs, rows: Int32s, sums: Floats
    ) -> None:
        """Add transition i to `sums[rows[i]]`, unless `rows[i]` is negative."""

    @abstractmethod
    def compute_scores(self, totals: Floats, groups: Floats, *, include_tables: bool) -> Scores:
        """Compute the reported scores of a set of units.

        Args:
            totals: Their row of sums, or only its core.
            groups: Their core sums by contiguous group, for confidence intervals.
            include_tables: Whether to include tables, such as the reliability diagram.
        """


def to_finite_or_none(value: float) -> float | None:
    """Return `value` as a float, or None if it is NaN or infinite, which JSON cannot encode."""
    return float(value) if math.isfinite(value) else None
