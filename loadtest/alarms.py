"""Compare the engine's false alerts and detection delays, at its defaults, with three drift rules.

    python -m loadtest.alarms quiet|delay|fleet|long|labels [--runs N] [--seed S]

Each part prints a Markdown table. Every calibration alert counts, whatever its kind or severity.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from river import drift
from scipy.special import log_softmax, ndtr

from calibrant.kernels.arrays import Floats
from calibrant.stats.probability import convert_to_logits
from loadtest.markdown import print_table
from loadtest.streams import (
    CALIBRATED_STREAMS,
    GAUSSIAN,
    INDEPENDENT,
    Sample,
    Stream,
    create_simulated_monitor,
    draw_fleet_sample,
    ingest_rows,
    ingest_sample,
    ingest_with_delayed_outcomes,
    list_calibration_alerts,
)

UNIT_COUNT, CHANGE_INDEX = 100_000, 20_000
#: The peers run unit by unit in Python, so they get only the first seeds.
MAX_PEER_RUNS = 25

type Table = Iterator[list[str]]
#: Maps (sample, start) to the number of units from `start` to the next alert, or infinity.
type Detector = Callable[[Sample, int], float]


def detect_with_engine(sample: Sample, start: int) -> float:
    monitor, n = create_simulated_monitor(), len(sample.outcome)
    for batch_start in range(0, n, 10_000):
        ingest_rows(
            monitor, sample.build_rows(np.arange(batch_start, min(batch_start + 10_000, n)))
        )
        for alert in list_calibration_alerts(monitor):
            if alert["at_unit"] > start:
                return alert["at_unit"] - start
    return np.inf


def _score_units(sample: Sample) -> tuple[Floats, Floats, Floats]:
    """Return each unit's log loss, confidence and correctness (0 or 1).

    For Gaussian forecasts, the last two refer to the central 90% interval.
    """
    n = len(sample.outcome)
    if sample.layout.task == "gaussian":
        mean, std = sample.values.T
        z = (sample.outcome - mean) / std
        return z**2 / 2 + np.log(std), np.full(n, 0.9), 1.0 * (ndtr(np.abs(z)) <= 0.95)
    log_p = log_softmax(convert_to_logits(sample.values, np.full(n, True)), axis=1)
    loss = -log_p[np.arange(n), sample.outcome.astype(int)]
    return loss, np.exp(log_p.max(axis=1)), 1.0 * (log_p.argmax(axis=1) == sample.outcome)


def detect_with_river(
    detector_class: Callable[[], drift.ADWIN], sample: Sample, start: int
) -> float:
    """Run one of river's drift detectors on the log loss."""
    detector = detector_class()
    for unit_count, loss in enumerate(_score_units(sample)[0].tolist(), 1):
        detector.update(loss)
        if detector.drift_detected and unit_count > start:
            return unit_count - start
    return np.inf


def detect_with_rolling_ece(sample: Sample, start: int) -> float:
    """Every 100 units, alert if the 15-bin ECE of the last 1,000 exceeds 0.1."""
    _, confidence, is_correct = _score_units(sample)
    block_gaps = np.zeros((len(is_correct) // 100 + 1, 15))
    cell_indexes = np.arange(len(is_correct)) // 100 + 1, np.ceil(confidence * 15).astype(int) - 1
    np.add.at(block_gaps, cell_indexes, is_correct - confidence)
    cumulative_gaps = block_gaps.cumsum(axis=0)
    window_gaps = np.abs(cumulative_gaps[10:] - cumulative_gaps[:-10]).sum(axis=1)
    alert_units = 1_000 + 100 * np.flatnonzero(window_gaps > 0.1 * 1_000)
    return min(alert_units[alert_units > start] - start, default=np.inf)


PEERS: dict[str, Detector] = {
    "ADWIN": partial(detect_with_river, drift.ADWIN),
    "Page-Hinkley": partial(detect_with_river, drift.PageHinkley),
    "rolling ECE": detect_with_rolling_ece,
}


def _measure_delays(
    draw_sample: Callable[[int], Sample], seeds: range, start: int
) -> list[list[float]]:
    """Return one list of delays per detector: the engine, then `PEERS`."""
    delays: list[list[float]] = [[] for _ in range(len(PEERS) + 1)]
    for seed in seeds:
        sample = draw_sample(seed)
        detectors = [detect_with_engine, *(PEERS.values() if seed in seeds[:MAX_PEER_RUNS] else ())]
        for detector, column in zip(detectors, delays, strict=False):
            column.append(detector(sample, start))
    return delays


def _format_alert_rate(delays: list[float]) -> str:
    return f"{np.isfinite(delays).mean():.1%}".replace(".0%", "%")


def _format_median(delays: list[float]) -> str:
    median = np.median(delays)
    return f"{median:,.0f}" if np.isfinite(median) else "missed"


def measure_false_alerts(seeds: range) -> Table:
    """The fraction of runs of 100,000 calibrated units that have an alert."""
    yield ["Stream", "calibrant", *PEERS]
    all_delays: list[list[float]] = [[] for _ in range(len(PEERS) + 1)]
    for name, stream in CALIBRATED_STREAMS.items():
        delays = _measure_delays(partial(stream.draw_sample, UNIT_COUNT), seeds, 0)
        all_delays = [old + new for old, new in zip(all_delays, delays, strict=True)]
        yield [name, *map(_format_alert_rate, delays)]
    yield ["**all**", *map(_format_alert_rate, all_delays)]


def measure_detection_delays(seeds: range) -> Table:
    """The median number of units from a change to the next alert. Earlier alerts are ignored."""
    yield ["Change", "calibrant", *PEERS]
    with_late_drift = partial(INDEPENDENT.with_drift, start=CHANGE_INDEX)
    streams: dict[str, tuple[Stream, int]] = {
        **{
            f"temperature x{x:g}": (with_late_drift(factor=x), 40_000)
            for x in (1.3, 1.5, 2, 0.6, 0.25)
        },
        "x2, AR 0.9": (Stream(rho=0.9).with_drift(factor=2, start=CHANGE_INDEX), 40_000),
        "x2, sticky": (
            CALIBRATED_STREAMS["sticky"].with_drift(factor=2, start=CHANGE_INDEX),
            UNIT_COUNT,
        ),
        "x2, 10 classes": (
            CALIBRATED_STREAMS["10 classes"].with_drift(factor=2, start=CHANGE_INDEX),
            30_000,
        ),
        "ramp to x2 over 100,000 units": (with_late_drift(factor=2, ramp=UNIT_COUNT), UNIT_COUNT),
        "class bias of 1 logit": (with_late_drift(bias=1), 30_000),
        "distorted curve": (with_late_drift(factor=0.4, label_noise_rate=0.2), 30_000),
        "Gaussian scale x1.5": (GAUSSIAN.with_drift(factor=1.5, start=CHANGE_INDEX), 30_000),
        "Gaussian bias of 0.5 std": (GAUSSIAN.with_drift(bias=0.5, start=CHANGE_INDEX), 30_000),
    }
    for name, (stream, n) in streams.items():
        delays = _measure_delays(partial(stream.draw_sample, n), seeds, CHANGE_INDEX)
        yield [name, *map(_format_median, delays)]
    draw_stale = partial(INDEPENDENT.with_drift(factor=2).draw_sample, 10_000)
    yield ["x2 from the first step", *map(_format_median, _measure_delays(draw_stale, seeds, 0))]
    event_delays = _measure_delays(lambda seed: draw_stale(seed)._replace(is_pooled=True), seeds, 0)
    yield ["x2 from the first pooled event", *map(_format_median, event_delays)]


def measure_fleets(seeds: range) -> Table:
    """False alerts on interleaved sources, and the delay to identify 1 drifting source of 200."""
    yield ["Fleet", "Result"]
    for source_count in (20, 100, 500):
        alerted_counts = dict.fromkeys(CALIBRATED_STREAMS, 0)
        for name, stream in CALIBRATED_STREAMS.items():
            # `outlier_count` is for the whole fleet, so only the first source has outliers.
            streams = [stream] + [replace(stream, outlier_count=0)] * (source_count - 1)
            for seed in seeds[: len(seeds) // 10]:
                monitor = ingest_sample(
                    draw_fleet_sample(streams, UNIT_COUNT // source_count, seed)
                )
                alerted_counts[name] += bool(list_calibration_alerts(monitor))
        breakdown = "".join(f"; {name}: {count}" for name, count in alerted_counts.items() if count)
        run_count = len(CALIBRATED_STREAMS) * (len(seeds) // 10)
        yield [
            f"{source_count} calibrated sources",
            f"{sum(alerted_counts.values())} of {run_count} runs{breakdown}",
        ]
    for start in (1_000, 10_000):
        streams = [INDEPENDENT.with_drift(factor=2, start=start)] + [INDEPENDENT] * 199
        delays, isolated_count = [], 0
        for seed in seeds[: len(seeds) // 5]:
            alerts = list_calibration_alerts(
                ingest_sample(draw_fleet_sample(streams, start + 1_500, seed))
            )
            delays.append(alerts[0]["at_unit"] / 200 - start if alerts else np.inf)
            isolated_count += bool(alerts) and all(
                alert["segments"] == [{"source": "000"}] and not alert["overall"]
                for alert in alerts
            )
        yield [
            f"one of 200 goes x2 after {start:,} units of its own",
            f"named after a median of {_format_median(delays)} more; "
            f"alone and within 1,500 in {isolated_count} of {len(delays)} runs",
        ]


def measure_long_streams(seeds: range) -> Table:
    """Alerts in 10 million units that are just inside the tolerance."""
    yield ["Stream", "Runs with an alert"]
    alerted_count, run_seeds = 0, seeds[: len(seeds) // 10]
    for seed in run_seeds:
        monitor = create_simulated_monitor()
        for part in range(100):
            ingest_sample(
                CALIBRATED_STREAMS["temperature x1.05"].draw_sample(UNIT_COUNT, (seed, part)),
                monitor,
            )
        alerted_count += bool(list_calibration_alerts(monitor))
    yield ["10 million units at x1.05", f"{alerted_count} of {len(run_seeds)}"]


def measure_delayed_outcomes(seeds: range) -> Table:
    """Alerts when the delay of an outcome depends on its class, or most outcomes are missing."""
    yield ["Outcomes", "Calibrated runs with an alert", "Runs that caught x2 from row 50,000"]
    indexes = np.arange(UNIT_COUNT)
    schedules: dict[str, Callable[[Sample, int], Floats]] = {
        "positives at once, negatives every 20,000 rows": lambda sample, _: np.where(
            sample.outcome == 1, indexes, (indexes // 20_000 + 1) * 20_000 - 1
        ),
        "positives at once, negatives 20,000 rows late": lambda sample, _: np.where(
            sample.outcome == 1, indexes, (indexes // 5_000 + 5) * 5_000
        ),
        "a random 5%, 100 rows late": lambda _, seed: np.where(
            np.random.default_rng((seed, 1)).random(UNIT_COUNT) < 0.05, indexes + 100, np.inf
        ),
    }
    run_seeds = seeds[: len(seeds) // 5]
    for name, get_due_indexes in schedules.items():
        counts = []
        for stream in (INDEPENDENT, INDEPENDENT.with_drift(factor=2, start=50_000)):
            samples = ((stream.draw_sample(UNIT_COUNT, seed), seed) for seed in run_seeds)
            monitors = (
                ingest_with_delayed_outcomes(sample, get_due_indexes(sample, seed))
                for sample, seed in samples
            )
            counts.append(sum(bool(list_calibration_alerts(monitor)) for monitor in monitors))
        yield [name, *(f"{count} of {len(run_seeds)}" for count in counts)]


PARTS = {
    "quiet": measure_false_alerts,
    "delay": measure_detection_delays,
    "fleet": measure_fleets,
    "long": measure_long_streams,
    "labels": measure_delayed_outcomes,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--runs", type=int, default=100, help="slow parts use a fifth or a tenth")
    parser.add_argument("--seed", type=int, default=10_000, help="the first seed")
    options = parser.parse_args()
    print_table(PARTS[options.part](range(options.seed, options.seed + options.runs)))


if __name__ == "__main__":
    main()
