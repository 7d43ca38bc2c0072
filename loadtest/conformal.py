"""Compare calibrant's three conformal methods with MAPIE's ACI, under delayed outcomes.

    python -m loadtest.conformal                       # simulated streams
    python -m loadtest.conformal LOG CALIBRATION_LOG   # CSVs of numeric forecasts and earlier rows

Every method starts from the same calibration rows, treats each source as a separate stream, and
receives each outcome after `delay` more rows of its source. Interval scores are relative to static
split conformal. All figures are computed here, from the issued intervals.
"""

import argparse
import math
import time
import warnings
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
from mapie.regression import TimeSeriesRegressor
from sklearn.dummy import DummyRegressor

from calibrant import formats
from calibrant.engine import commands
from calibrant.engine.records import Deploy, Ingest, Request
from calibrant.engine.rows import Rows
from calibrant.formats.batches import concatenate_rows, select_rows
from loadtest.markdown import print_table

COVERAGE, MISCOVERAGE = 0.9, 0.1
ACI_STEP = 0.005
BATCH_SIZE = 1_000
QUANTILE_COLUMNS = ("q_0.05", "q_0.95")
HEADER = "Stream", "Delay", "Method", "Coverage", "Interval score", "Unbounded", "Updates a second"


def simulate_streams(
    unit_count: int, seed: int
) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
    """Yield (name, log, calibration rows) for Gaussian forecasts that start calibrated."""
    rng, calibration_count = np.random.default_rng(seed), 1_000
    progress = np.maximum(np.arange(-calibration_count, unit_count), 0) / unit_count
    noise = rng.normal(size=(4, calibration_count + unit_count))
    # AR(1) with coefficient 0.95. The average has variance alpha / (2 - alpha) = 1 / 39.
    autocorrelated = pd.Series(noise[3]).ewm(alpha=0.05, adjust=False).mean().to_numpy()
    errors = {
        "independent": noise[0],
        "spread triples": noise[1] * np.where(progress > 0.5, 3, 1),
        "bias drifts": noise[2] - 4 * progress,
        "autocorrelated": autocorrelated * math.sqrt(39),
    }
    for name, z in errors.items():
        mean, std = rng.normal(50, 10, len(z)), rng.uniform(1, 3, len(z))
        rows = pd.DataFrame({"mean": mean, "std": std, "outcome": mean + std * z})
        yield name, rows[calibration_count:].reset_index(drop=True), rows[:calibration_count]


def standardize_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Return each row's source, location, scale and z = (outcome - location) / scale."""
    if "point" in rows:
        location, scale = rows["point"], 1.0
    elif "std" in rows:
        location, scale = rows["mean"], rows["std"]
    else:
        names = ("lower", "upper") if "lower" in rows else QUANTILE_COLUMNS
        lower, upper = (rows[name] for name in names)
        location, scale = (lower + upper) / 2, ((upper - lower) / 2).replace(0, 1)
    columns = {"location": location, "scale": scale, "z": (rows["outcome"] - location) / scale}
    return pd.DataFrame(columns).assign(source=rows.get("source", ""))


def compute_bounds_by_source(
    compute_bounds, log: pd.DataFrame, calibration: pd.DataFrame, delay: int
) -> np.ndarray:
    """Call `compute_bounds(z, calibration_z, delay)` per source, and convert to outcome units."""
    rows = standardize_rows(log)
    calibration_z = standardize_rows(calibration).groupby("source")["z"]
    bounds = np.empty((len(rows), 2))
    for source, source_rows in rows.groupby("source"):
        bounds[source_rows.index] = compute_bounds(
            source_rows["z"].to_numpy(), calibration_z.get_group(source).to_numpy(), delay
        )
    return rows[["location"]].to_numpy() + rows[["scale"]].to_numpy() * bounds


def compute_static_bounds(z: np.ndarray, calibration_z: np.ndarray, delay: int) -> np.ndarray:
    """Split conformal prediction with a threshold that is never updated."""
    threshold = np.sort(np.abs(calibration_z))[math.ceil((len(calibration_z) + 1) * COVERAGE) - 1]
    return np.array([-threshold, threshold])


def compute_mapie_bounds(z: np.ndarray, calibration_z: np.ndarray, delay: int) -> np.ndarray:
    """For each row: predict, then update the level and the scores with the outcome that is due."""
    x = np.zeros((1, 1))
    zero_regressor = DummyRegressor(strategy="constant", constant=0.0).fit(x, [0.0])
    model = TimeSeriesRegressor(zero_regressor, method="aci", cv="prefit")
    model.fit(np.zeros((len(calibration_z), 1)), calibration_z)
    bounds = np.empty((len(z), 2))
    for i in range(len(z)):
        bounds[i] = model.predict(x, confidence_level=COVERAGE, allow_infinite_bounds=True)[1].flat
        if i >= delay:
            outcome = z[i - delay : i - delay + 1]
            model.adapt_conformal_inference(x, outcome, gamma=ACI_STEP)
            model.update(x, outcome)
    return bounds


def run_engine(
    method: str, log: pd.DataFrame, calibration: pd.DataFrame | None, delay: int
) -> tuple[np.ndarray, float]:
    """Return the bounds, and the CPU seconds of all engine stages, including drift detection."""
    settings = {"coverage": COVERAGE, "conformal": {"method": method, "step": ACI_STEP}}
    monitor, _ = commands.create_monitor("benchmark", settings, time=0)

    def parse_rows(rows: pd.DataFrame, kind: str = "predictions") -> Rows:
        body = rows.to_csv(index=False).encode()
        return formats.decode_request(
            body, content_type="text/csv", kind=kind, settings=monitor.settings, layout=None
        ).rows

    if calibration is not None:
        monitor.apply_record(Deploy(time=0, calibration={}, rows=parse_rows(calibration)))
    log_with_ids, indexes = log.assign(id=log.index), log.index.to_series()
    sources = standardize_rows(log)["source"]
    # An outcome sorts just after the prediction that is `delay` rows later in its source.
    due_indexes = indexes.groupby(sources).shift(-delay).fillna(len(log)) + 0.5
    outcomes = parse_rows(log_with_ids.filter(["id", "source", "outcome"]), "outcomes")
    rows = concatenate_rows([parse_rows(log_with_ids.drop(columns="outcome")), outcomes])
    order = np.argsort(np.r_[indexes, due_indexes], kind="stable")
    records = [
        Ingest(
            time=0,
            rows=select_rows(rows, batch),
            requests=(Request(row_count=len(batch), answer=True),),
        )
        for batch in np.array_split(order, math.ceil(len(order) / BATCH_SIZE))
    ]
    start = time.process_time()
    answers = [
        row for record in records for row in monitor.apply_record(record)[0]["answers"] if row
    ]
    seconds = time.process_time() - start
    bounds = np.array([(answer["lower"], answer["upper"]) for answer in answers], float)
    return np.where(np.isnan(bounds), [-np.inf, np.inf], bounds), seconds


def score_intervals(bounds: np.ndarray, outcome: np.ndarray) -> tuple[float, float, int]:
    """Return the coverage, the mean Winkler score of bounded intervals, and the unbounded count."""
    lower, upper = bounds.T
    miss_distance = np.maximum(np.maximum(lower - outcome, outcome - upper), 0)
    scores = upper - lower + 2 / MISCOVERAGE * miss_distance
    is_bounded = np.isfinite(scores)
    return (miss_distance == 0).mean(), scores[is_bounded].mean(), int((~is_bounded).sum())


def compare_methods(
    name: str, log: pd.DataFrame, calibration: pd.DataFrame, delay: int, include_mapie: bool
):
    """Yield one table row per method."""
    runs = {
        "tracking": run_engine("tracking", log, calibration, delay),
        "tracking, no calibration rows": run_engine("tracking", log, None, delay),
        "aci": run_engine("aci", log, calibration, delay),
        "split": run_engine("split", log, calibration, delay),
    }
    if include_mapie:
        start = time.process_time()
        bounds = compute_bounds_by_source(compute_mapie_bounds, log, calibration, delay)
        runs["MAPIE ACI"] = bounds, time.process_time() - start
    outcome = log["outcome"].to_numpy()
    static_bounds = compute_bounds_by_source(compute_static_bounds, log, calibration, delay)
    _, static_score, _ = score_intervals(static_bounds, outcome)
    for method, (bounds, seconds) in runs.items():
        coverage, score, unbounded_count = score_intervals(bounds, outcome)
        relative_score, rate = f"{score / static_score:.3f}", len(log) / seconds
        yield name, delay, method, f"{coverage:.2%}", relative_score, unbounded_count, rate


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path, metavar="LOG")
    parser.add_argument("--delays", nargs="+", type=int, default=[0, 24, 200])
    parser.add_argument("--units", type=int, default=5_000, help="units per simulated stream")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-mapie", action="store_true", help="skip MAPIE, which is slow")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="mapie")  # It warns on every update.
    if len(options.files) not in (0, 2):
        parser.error(f"got {len(options.files)} files, expected LOG and CALIBRATION_LOG, or none")
    streams = simulate_streams(options.units, options.seed)
    if options.files:
        streams = [(options.files[0].name.split(".")[0], *map(pd.read_csv, options.files))]

    run_engine("tracking", *next(simulate_streams(1_000, 0))[1:], delay=1)  # Loads the kernels.
    tables = (
        compare_methods(name, log, calibration, delay, include_mapie=not options.no_mapie)
        for name, log, calibration in streams
        for delay in options.delays
    )
    print_table(chain([HEADER], chain.from_iterable(tables)))


if __name__ == "__main__":
    main()
