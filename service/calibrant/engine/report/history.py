"""A monitor's scores over its lifetime."""

from itertools import pairwise

import numpy as np

from calibrant.engine.calibrate.methods import MIN_UNIT_COUNT, fit_factor
from calibrant.engine.monitor import Monitor
from calibrant.engine.report.window import build_score_view, describe_estimate
from calibrant.engine.score.scorer import Scorer, select_span
from calibrant.engine.tasks import Task
from calibrant.engine.tasks.base import to_finite_or_none
from calibrant.kernels.arrays import Floats, Structs
from calibrant.report import Block, Span, format_rfc3339
from calibrant.stats.batch_means import merge_into_groups
from calibrant.stats.calibrators import Estimate

#: A trend point needs about this many blocks for its error bars.
_BLOCKS_PER_POINT = 10


def build_history(monitor: Monitor, limit: int | None = None) -> list[Block]:
    """Return the latest `limit` blocks, oldest first. Old blocks are merged."""
    if not monitor.stages:
        return []
    scorer = build_score_view(monitor)
    blocks, sums = scorer.blocks.get_lifetime_blocks()
    first = 0 if limit is None else max(0, len(blocks) - limit)
    return _build_periods(monitor, scorer, blocks, sums, list(range(first, len(sums))))


def build_trend(monitor: Monitor, point_count: int = 60) -> list[Block]:
    """Merge the whole history into about `point_count` blocks, split at each deploy."""
    if not monitor.stages:
        return []
    scorer = build_score_view(monitor)
    blocks, sums = scorer.blocks.get_lifetime_blocks()
    if not len(blocks):
        return []
    ends = np.cumsum(sums[:, 0])
    point_count = max(min(point_count, len(sums) // _BLOCKS_PER_POINT), min(len(sums), 4))
    point_indexes = (ends - sums[:, 0] / 2) * point_count // ends[-1]
    is_deploy = np.diff(np.nan_to_num(blocks["deployed"]), prepend=-1) != 0
    starts = np.flatnonzero(is_deploy | (np.diff(point_indexes, prepend=-1) != 0)).tolist()
    return _build_periods(monitor, scorer, blocks, sums, starts)


def build_span(blocks: Structs | None) -> Span:
    """Return the range of `ts` that `blocks` cover."""
    if blocks is None or not len(blocks):
        return {"from": None, "to": None}
    start, end = blocks["start"].min(), blocks["end"].max()
    return {"from": format_rfc3339(start), "to": format_rfc3339(end)}


def _build_periods(
    monitor: Monitor, scorer: Scorer, blocks: Structs, sums: Floats, starts: list[int]
) -> list[Block]:
    """Merge the `blocks` from each index in `starts` to the next, and fit each period's factor."""
    task, ranges = monitor.task, [slice(*pair) for pair in pairwise([*starts, len(blocks)])]
    assert task
    periods = [_build_block(task, blocks[rows], sums[rows]) for rows in ranges]
    if not task.factor_name:
        return periods
    sample = scorer.sample.get_units()
    latest = monitor.calibrations.current.apply_pooling_head(scorer.window_units.get_latest_units())
    unit_count = scorer.blocks.unit_count
    latest_numbers = np.arange(unit_count - len(latest.metadata), unit_count)
    for period, rows in zip(periods, ranges, strict=True):
        is_recent = period["first_unit"] >= unit_count - len(latest_numbers)
        numbers, units = (latest_numbers, latest) if is_recent else sample
        bounds = (period["first_unit"], blocks["last_unit"][rows].max() + 1)
        units = select_span(units.select_rows(slice(*numbers.searchsorted(bounds))), blocks[rows])
        estimate = Estimate(note="too few of these units are still stored")
        if len(units.metadata) >= min(period["scores"]["n"], MIN_UNIT_COUNT):
            estimate = fit_factor(task, units)
        period["scores"].update(describe_estimate(task, estimate))
    return periods


def _build_block(task: Task, blocks: Structs, sums: Floats) -> Block:
    return {
        "first_unit": int(blocks["first_unit"].min()),
        "span": build_span(blocks),
        "deployed": to_finite_or_none(blocks["deployed"][-1]),
        "scores": task.compute_scores(
            sums.sum(axis=0), merge_into_groups(sums), include_tables=False
        ),
    }
