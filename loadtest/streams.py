"""Seeded simulated streams of known calibration, and functions that run the engine on them.

Serial dependence comes from latent variables whose marginal distribution is always standard normal,
so a dependent stream is exactly as well calibrated as an independent one. The deployed temperature
or scale is always 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.signal import lfilter
from scipy.special import expit, ndtr, ndtri, softmax, stdtrit

from calibrant.engine import commands
from calibrant.engine.detect.signals import CALIBRATION_KINDS
from calibrant.engine.monitor import Monitor
from calibrant.engine.records import Ingest, Request
from calibrant.engine.report import queries
from calibrant.engine.rows import Layout, Rows, Text
from calibrant.kernels.arrays import Floats, Int64s
from calibrant.report import Alert

START_TIME = 1_800_000_000.0


class Sample(NamedTuple):
    """Labelled predictions, one second apart. With `is_pooled`, each is an event of one step."""

    layout: Layout
    values: Floats
    outcome: Floats
    source: Int64s | None = None
    is_pooled: bool = False

    def build_rows(
        self, indexes: Int64s, *, predictions: bool = True, outcomes: bool = True
    ) -> Rows:
        """Return the rows at `indexes`. Without `predictions` or `outcomes`, they have join ids."""
        return Rows(
            layout=self.layout if predictions else None,
            values=self.values[indexes] if predictions else np.empty((len(indexes), 0)),
            is_logit=np.full(len(indexes), self.layout.task in ("binary", "multiclass")),
            outcome=self.outcome[indexes] if outcomes else np.full(len(indexes), np.nan),
            ts=START_TIME + indexes,
            end=np.full(len(indexes), self.is_pooled),
            id=None if predictions and outcomes else _format_zero_padded(indexes, 9),
            event=_format_zero_padded(indexes, 9) if self.is_pooled else None,
            source=None if self.source is None else _format_zero_padded(self.source[indexes], 3),
        )

    def to_intervals(self, level: float = 0.9) -> Sample:
        """Convert Gaussian forecasts to their central intervals of coverage `level`."""
        mean, std = self.values.T
        half_width = ndtri((1 + level) / 2) * std
        bounds = np.column_stack([mean - half_width, mean + half_width])
        return self._replace(layout=Layout("interval", 2), values=bounds)


def _format_zero_padded(numbers: Int64s, width: int) -> Text:
    digits = numbers[:, None] // 10 ** np.arange(width)[::-1] % 10 + ord("0")
    offsets = np.arange(len(numbers) + 1, dtype=np.int32) * width
    return Text(offsets, digits.astype(np.uint8).ravel())


@dataclass(frozen=True)
class Drift:
    """Miscalibration in rows `start` to `stop`, which reaches full strength after `ramp` rows."""

    factor: float = 1.0  # multiplies the true temperature or scale
    bias: float = 0.0  # added to the last class's true logit, or to the outcome in units of `std`
    label_noise_rate: float = 0.0  # the fraction of labels that are drawn uniformly
    start: int = 0
    stop: int | None = None
    ramp: int = 1

    def compute_strength(self, n: int) -> Floats:
        """Return the strength, from 0 to 1, at each of `n` rows."""
        indexes = np.arange(n)
        return np.clip((indexes - self.start + 1) / self.ramp, 0, 1) * (indexes < (self.stop or n))


@dataclass(frozen=True)
class Stream:
    """The parameters of a simulated stream. A run is a group of consecutive rows.

    Attributes:
        model: `class_count` draws logits, then a label from them. `episodes` draws one binary label
            per run, then each row's posterior log odds from a noisy observation of it. `gaussian`
            draws a mean and a standard deviation, then an outcome.
        logit_stds: The logits' standard deviations; each applies to 20,000 rows in turn.
        logit_offset: Added to the last logit.
        rho: The AR(1) coefficient of the latent variables.
        run_length_range: The minimum and maximum number of rows in a run.
        run_variance_fraction: The fraction of the latent variance that is constant within a run.
        label_coupling: Labels come from inverting the class distribution at a serially dependent
            uniform variate, starting at the `top` class or the `last` one. With `none`, the
            variates are independent.
        student_df: If set, Gaussian forecasts have unit-variance Student's t errors with these
            degrees of freedom.
        outlier_count: The number of isolated misclassifications with a logit of 30.
    """

    model: Literal["classes", "episodes", "gaussian"] = "classes"
    class_count: int = 2
    logit_stds: tuple[float, ...] = (2.5,)
    logit_offset: float = 0.0
    rho: float = 0.0
    run_length_range: tuple[int, int] = (1, 1)
    run_variance_fraction: float = 0.0
    label_coupling: Literal["top", "last", "none"] = "top"
    student_df: float | None = None
    outlier_count: int = 0
    drift: Drift = Drift()

    def with_drift(self, **drift: Any) -> Stream:
        return replace(self, drift=Drift(**drift))

    def draw_sample(self, n: int, seed: int | Sequence[int]) -> Sample:
        rng = np.random.default_rng(seed)
        run_lengths = rng.integers(
            *self.run_length_range, endpoint=True, size=n // self.run_length_range[0] + 1
        )
        run_indexes = np.repeat(np.arange(len(run_lengths)), run_lengths)[:n]
        strength = self.drift.compute_strength(n)
        if self.model == "gaussian":
            return self._draw_gaussian(rng, run_indexes, strength)
        draw_logits = self._draw_episodes if self.model == "episodes" else self._draw_classes
        logits, labels = draw_logits(rng, run_indexes, strength)
        outliers = rng.integers(n, size=self.outlier_count)
        logits[outliers, -1], labels[outliers] = 30.0, 0
        layout = Layout("binary" if self.class_count == 2 else "multiclass", logits.shape[1])
        return Sample(layout, logits, labels.astype(float))

    def _draw_latent(
        self, rng: np.random.Generator, run_indexes: Int64s, column_count: int
    ) -> Floats:
        """Return standard normal variables of shape (rows, `column_count`)."""
        per_row = rng.standard_normal((len(run_indexes), column_count))
        if self.rho:
            per_row[1:] *= np.sqrt(1 - self.rho**2)
            per_row = np.ascontiguousarray(lfilter([1], [1, -self.rho], per_row, axis=0))
        if not self.run_variance_fraction:
            return per_row
        per_run = rng.standard_normal((run_indexes[-1] + 1, column_count))[run_indexes]
        return (
            np.sqrt(self.run_variance_fraction) * per_run
            + np.sqrt(1 - self.run_variance_fraction) * per_row
        )

    def _draw_classes(
        self, rng: np.random.Generator, run_indexes: Int64s, strength: Floats
    ) -> tuple[Floats, Int64s]:
        n, k = len(run_indexes), self.class_count
        logit_std = np.take(self.logit_stds, np.arange(n) // 20_000, mode="wrap")
        logits = logit_std[:, None] * self._draw_latent(rng, run_indexes, 1 if k == 2 else k)
        logits[:, -1] += self.logit_offset
        true_logits = logits / self.drift.factor ** strength[:, None]
        true_logits[:, -1] += self.drift.bias * strength
        noise_rate = self.drift.label_noise_rate * strength[:, None]
        p = expit(true_logits) if k == 2 else softmax(true_logits, axis=1)
        p = (1 - noise_rate) * p + noise_rate / k

        if self.label_coupling == "none":
            uniforms = rng.random(n)
        else:
            uniforms = ndtr(self._draw_latent(rng, run_indexes, 1)[:, 0])
        if k == 2:
            is_flipped = (self.label_coupling == "top") & (logits[:, 0] < 0)
            return logits, (np.where(is_flipped, 1 - uniforms, uniforms) < p[:, 0]).astype(int)
        order = (
            np.argsort(-logits)
            if self.label_coupling == "top"
            else np.tile(np.arange(k)[::-1], (n, 1))
        )
        is_past_class = (
            uniforms[:, None] >= np.take_along_axis(p, order, axis=1).cumsum(axis=1)[:, :-1]
        )
        return logits, order[np.arange(n), is_past_class.sum(axis=1)]

    def _draw_episodes(
        self, rng: np.random.Generator, run_indexes: Int64s, strength: Floats
    ) -> tuple[Floats, Int64s]:
        labels = (rng.random(run_indexes[-1] + 1) < expit(self.logit_offset)).astype(int)[
            run_indexes
        ]
        logit_std, noise = self.logit_stds[0], self._draw_latent(rng, run_indexes, 1)[:, 0]
        log_odds = self.logit_offset + logit_std * (logit_std * (labels - 0.5) + noise)
        return (log_odds * self.drift.factor**strength)[:, None], labels

    def _draw_gaussian(
        self, rng: np.random.Generator, run_indexes: Int64s, strength: Floats
    ) -> Sample:
        mean, log_std, error = self._draw_latent(rng, run_indexes, 3).T
        if self.student_df:
            grid = np.linspace(-6, 6, 1201)
            error = np.interp(error, grid, stdtrit(self.student_df, ndtr(grid)))
            error *= np.sqrt(1 - 2 / self.student_df)
        std = np.exp(0.3 * log_std)
        outcome = mean + std * (self.drift.factor**strength * error + self.drift.bias * strength)
        return Sample(Layout("gaussian", 2), np.column_stack([mean, std]), outcome)


def draw_fleet_sample(streams: Sequence[Stream], rows_per_source: int, seed: int) -> Sample:
    """Interleave one source per stream, round-robin. The sources are named 000, 001 and so on."""
    samples = [
        stream.draw_sample(rows_per_source, (seed, source)) for source, stream in enumerate(streams)
    ]
    values = np.stack([sample.values for sample in samples], axis=1)
    return Sample(
        samples[0].layout,
        values.reshape(-1, values.shape[2]),
        np.column_stack([sample.outcome for sample in samples]).ravel(),
        np.tile(np.arange(len(streams)), rows_per_source),
    )


def create_simulated_monitor(**settings: Any) -> Monitor:
    monitor, _ = commands.create_monitor("simulated", settings, START_TIME)
    return monitor


def ingest_rows(monitor: Monitor, rows: Rows) -> None:
    record = Ingest(time=monitor.time, rows=rows, requests=(Request(row_count=len(rows)),))
    commands.validate_record(monitor, record)
    monitor.apply_record(record)


def ingest_sample(
    sample: Sample, monitor: Monitor | None = None, batch_size: int = 10_000
) -> Monitor:
    """Ingest `sample`, each prediction with its outcome, into `monitor` or a new one."""
    monitor = monitor or create_simulated_monitor()
    for start in range(0, len(sample.outcome), batch_size):
        ingest_rows(
            monitor,
            sample.build_rows(np.arange(start, min(start + batch_size, len(sample.outcome)))),
        )
    return monitor


def ingest_with_delayed_outcomes(
    sample: Sample, due_indexes: Floats, batch_size: int = 500
) -> Monitor:
    """Ingest outcome i after the batch that has prediction `due_indexes[i]`; never if infinite."""
    monitor, n = create_simulated_monitor(), len(sample.outcome)
    for start in range(0, n, batch_size):
        ingest_rows(
            monitor, sample.build_rows(np.arange(start, min(start + batch_size, n)), outcomes=False)
        )
        if len(
            indexes := np.flatnonzero((due_indexes >= start) & (due_indexes < start + batch_size))
        ):
            ingest_rows(monitor, sample.build_rows(indexes, predictions=False))
    return monitor


def list_calibration_alerts(monitor: Monitor) -> list[Alert]:
    """Return the calibration alerts of any status and severity, oldest first."""
    alerts = [alert for alert in queries.list_alerts(monitor) if alert["kind"] in CALIBRATION_KINDS]
    return sorted(alerts, key=lambda alert: (alert["at_unit"], alert["severity"] != "warning"))


INDEPENDENT, GAUSSIAN = Stream(), Stream("gaussian")
_RARE_POSITIVES = Stream(logit_stds=(2.0,), logit_offset=-6.35)

#: Streams that are calibrated to within the default tolerance.
CALIBRATED_STREAMS = {
    "independent": INDEPENDENT,
    "10 classes": Stream(class_count=10, logit_stds=(3.0,)),
    "AR 0.9": Stream(rho=0.9),
    "AR 0.99": Stream(rho=0.99),
    "AR 0.99, noise favours a class": Stream(rho=0.99, label_coupling="last"),
    "AR 0.99, logits only": Stream(rho=0.99, label_coupling="none"),
    "10 classes, AR 0.9": Stream(class_count=10, logit_stds=(3.0,), rho=0.9),
    "sessions": Stream(run_length_range=(200, 1_000), run_variance_fraction=0.2),
    "weak sessions": Stream(run_length_range=(200, 1_000), run_variance_fraction=0.03),
    "sticky": Stream(run_length_range=(50, 200), run_variance_fraction=1.0),
    "episodes": Stream(
        "episodes", logit_stds=(2.0,), run_length_range=(50, 200), run_variance_fraction=0.7
    ),
    "input shift": Stream(logit_stds=(2.5, 1.2, 5.0)),
    "input shift, AR 0.9": Stream(logit_stds=(2.5, 1.2, 5.0), rho=0.9),
    "1% positives": _RARE_POSITIVES,
    "1% positives, AR 0.9": replace(_RARE_POSITIVES, rho=0.9),
    "ten blunders": Stream(outlier_count=10),
    "temperature x1.05": INDEPENDENT.with_drift(factor=1.05),
    "Gaussian": GAUSSIAN,
    "Gaussian, AR 0.99": Stream("gaussian", rho=0.99),
    "Gaussian, heavy tails": Stream("gaussian", student_df=5),
}
