"""Builds the answers in a receipt from forecasts and conformal thresholds."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from calibrant.engine.records import Request
from calibrant.engine.tasks import Task
from calibrant.engine.units import ANSWERED_ONLY, ISSUED, ClassForecast, UnitBatch
from calibrant.kernels.arrays import Floats, Structs
from calibrant.report import Answer

# How a row is answered. 0 means that its request asked for no answers.
_DEFAULT_FORMAT, _LIST_FORMAT = 1, 2


class AnswerCollector:
    """Collects `answers`, which has an element for each row of a record's `requests`."""

    def __init__(self, requests: Sequence[Request]) -> None:
        formats = [request.answer * (_DEFAULT_FORMAT + request.as_list) for request in requests]
        row_counts = [request.row_count for request in requests]
        self._formats = np.repeat(np.array(formats, np.uint8), row_counts)
        self.answers: list[Answer | None] = [None] * len(self._formats)

    def collect_answers(self, task: Task, units: UnitBatch, bounds: Structs) -> None:
        """Answer the rows in a batch. `bounds` is the result of `ConformalPredictor.update`."""
        metadata, forecast = units.transitions.metadata, units.forecast
        answered_indexes = np.flatnonzero(metadata["flags"] & (ISSUED | ANSWERED_ONLY))
        rows = metadata["row"][answered_indexes]
        for answer_format in (_DEFAULT_FORMAT, _LIST_FORMAT):
            if not (mask := self._formats[rows] == answer_format).any():
                continue
            indexes = answered_indexes[mask]
            if isinstance(forecast, ClassForecast):
                as_list = answer_format == _LIST_FORMAT or task.class_count > 2
                p, log_p = forecast.p[indexes], forecast.log_p[indexes]
                answers = _build_sets(bounds[indexes], p, log_p, task.class_labels, as_list)
            else:
                answers = _build_intervals(bounds[indexes])
            for row, answer in zip(rows[mask].tolist(), answers, strict=True):
                self.answers[row] = answer


def _build_sets(
    bounds: Structs, p: Floats, log_p: Floats, labels: Sequence[str | int], as_list: bool
) -> list[Answer]:
    """Return an answer with a prediction set for each row. An empty set is an abstention."""
    is_member = -log_p <= bounds["upper"][:, None]
    sizes = is_member.sum(axis=1)
    members = np.array(labels, object)[is_member.nonzero()[1]].tolist()
    sets = [members[start:stop] for start, stop in pairwise([0, *sizes.cumsum().tolist()])]
    abstentions = (bounds["abstain"] | (sizes == 0)).tolist()
    if as_list:
        rows = zip(p.tolist(), sets, abstentions, strict=True)
        return [{"probs": probs, "set": set_, "abstain": abstain} for probs, set_, abstain in rows]
    rows = zip(p[:, 1].tolist(), sets, abstentions, strict=True)
    return [{"prob": prob, "set": set_, "abstain": abstain} for prob, set_, abstain in rows]


def _build_intervals(bounds: Structs) -> list[Answer]:
    """Return an answer with an interval for each row. An unbounded side is None."""
    endpoints = np.array([bounds["lower"], bounds["upper"]])
    lowers, uppers = np.where(np.isfinite(endpoints), endpoints, np.array(None)).tolist()
    rows = zip(lowers, uppers, bounds["abstain"].tolist(), strict=True)
    return [{"lower": lower, "upper": upper, "abstain": abstain} for lower, upper, abstain in rows]
