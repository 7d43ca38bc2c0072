"""Decides what a user should do about a signal, and words it."""

import math
import re
from typing import NamedTuple, assert_never

from calibrant.engine.detect.signals import (
    ClassBias,
    Distortion,
    Evidence,
    ForecastBias,
    HighEce,
    MissingInput,
    PredictionShift,
    Signal,
    StaleFactor,
    UnscoredUnits,
    WrongCoverage,
)
from calibrant.engine.join import unscored
from calibrant.engine.join.segments import Segments
from calibrant.report import Action
from calibrant.settings import format_duration

#: An alert lists this many segments, and its summary names this many.
MAX_LISTED_SEGMENTS, _MAX_NAMED_SEGMENTS = 100, 3

_NUMBER_PATTERN = re.compile(r"\d[\d.e+-]*")
_UNSCORED_CAUSES = {
    unscored.SINGLE_CLASS_OUTCOMES: "outcomes are all one class while the other predictions get "
    "none, so if only that class gets confirmed, set outcomes.default and outcomes.timeout",
    unscored.UNMATCHED_OUTCOMES: "outcomes match no prediction, so check that both carry the same "
    "source, and the same id, event or ts",
    unscored.UNMATCHED_TIMES: "outcomes match no prediction: no ts matched, so check that both "
    "date a period by the same end, in the same time zone, and carry the same source",
    unscored.ID_CONFLICTS: "outcomes have the id of a prediction with another ts and are not "
    "joined, so leave out id if it only numbers rows, or else the outcomes' ts",
    unscored.LATE_STEPS: "steps arrive after their event was scored, so raise events.timeout, or "
    "check that event ids are not reused",
    unscored.PENDING_LIMIT: "the oldest predictions expire early because too many wait, so send "
    "their outcomes or lower outcomes.timeout; raising outcomes.max_pending helps up to 1 GiB",
}


class Finding(NamedTuple):
    """The fields of an alert that follow from its current signal.

    `fingerprint` changes when the advice or the affected segments do, but not when only a measured
    number does. Receivers are sent an update when it changes.
    """

    summary: str
    fingerprint: str
    action: Action = "inspect"
    direction: str | None = None
    overall: bool = True
    segments: tuple[dict[str, str], ...] = ()
    since: float | None = None
    deployed: float | None = None
    suggested: float | None = None
    expected_accuracy: float | None = None


class _Advice(NamedTuple):
    """A summary is `problem`, then the affected segments, then `remedy` with its punctuation.

    `variant` distinguishes problems that have the same `direction`, for the fingerprint.
    """

    problem: str
    remedy: str
    action: Action = "inspect"
    direction: str | None = None
    variant: str = ""


def build_finding(signal: Signal, segments: Segments) -> Finding:
    """Word `signal`. `segments` supplies the labels of its segment indexes."""
    evidence = signal.evidence
    problem, remedy, action, direction, variant = _build_advice(
        evidence, is_local=not signal.is_overall
    )
    if suspect := signal.temperature_suspect:
        next_step = "fit the calibration again" if signal.is_overall else "inspect that input"
        confidence = _describe_confidence(suspect.is_overconfident)
        remedy, action = f", perhaps because the model is {confidence}: {next_step}", "inspect"
    # Defer to the primary alert so that the two agree, except that no scale causes a bias.
    if signal.possible_cause and not isinstance(evidence, ForecastBias):
        remedy = f": see first to the {signal.possible_cause} alert, which may be the cause"
        action = "inspect"
    labels = tuple(map(segments.get_label, signal.segments[:MAX_LISTED_SEGMENTS]))
    location = "" if signal.is_overall else _describe_segments(labels, len(signal.segments))
    factor = evidence if isinstance(evidence, StaleFactor) else None
    shift = evidence if isinstance(evidence, PredictionShift) else None
    summary = f"{problem}{location}{remedy}."
    if isinstance(evidence, MissingInput | UnscoredUnits):
        fingerprint = summary
    else:
        count, checksum = len(signal.segments), sum(signal.segments)
        fingerprint = f"{direction}{variant} {count} {checksum} {_NUMBER_PATTERN.sub('', remedy)}"
    return Finding(
        summary=summary,
        fingerprint=fingerprint,
        action=action,
        direction=direction,
        overall=signal.is_overall,
        segments=labels,
        since=signal.since,
        deployed=factor.deployed if factor else None,
        suggested=factor.suggested if factor else None,
        expected_accuracy=shift.current if shift and shift.is_confidence else None,
    )


def _build_advice(evidence: Evidence, *, is_local: bool) -> _Advice:
    inspection = "inspect that input" if is_local else "check the model's inputs"
    match evidence:
        case StaleFactor():
            remedy, action = _build_factor_remedy(evidence, inspection, is_local=is_local)
            if evidence.mean_residual is not None:
                offset = _describe_offset(evidence.mean_residual)
                remedy += f"; outcomes also lie {offset}, which no scale fixes"
            direction = _describe_confidence(evidence.is_overconfident)
            return _Advice(f"The model is {direction}", remedy, action, direction)
        case ForecastBias():
            return _Advice(
                f"Outcomes lie {_describe_offset(evidence.mean_residual)}",
                f", and no scale fixes this: {inspection}, or retrain the model",
                "inspect" if is_local else "retrain",
                "forecasts too low" if evidence.is_too_low else "forecasts too high",
            )
        case ClassBias():
            return _Advice(
                f"Class {evidence.label} makes up {_format_percent(evidence.observed)} of outcomes "
                f"against a predicted {_format_percent(evidence.predicted)}",
                f", and no temperature fixes this: {inspection} and the labels, "
                "then fit the calibration again",
                direction="underpredicted" if evidence.is_too_low else "overpredicted",
            )
        case Distortion():
            top, rest = (
                ("seldom", "often") if evidence.is_top_overconfident else ("often", "seldom")
            )
            return _Advice(
                f"Sure predictions are right too {top} and hesitant ones too {rest}",
                f", and no temperature fixes this: {inspection} and the labels, "
                "then fit an isotonic calibration",
                direction="distorted",
                variant=f"-{top}",
            )
        case WrongCoverage(has_zero_spread=True):
            return _Advice(
                "Forecasts that state no uncertainty are exact for only "
                f"{_format_percent(evidence.observed)} of outcomes",
                f": {inspection}, and use the conformal intervals until the model is retrained",
                direction="overconfident",
            )
        case WrongCoverage():
            return _Advice(
                f"The stated {100 * evidence.level:g}% intervals hold "
                f"{_format_percent(evidence.observed)} of outcomes",
                f": {inspection}, and use the conformal intervals until the model is recalibrated",
                direction=_describe_confidence(evidence.is_overconfident),
            )
        case HighEce():
            ece, limit = evidence.ece, evidence.limit
            return _Advice(
                f"The calibration error is {ece:.2g} against a limit of {limit:g}",
                ": read the reliability diagram, and fit the calibration again",
            )
        case PredictionShift():
            return _build_shift_advice(evidence)
        case MissingInput():
            streams, duration = " or ".join(evidence.streams), format_duration(evidence.timeout)
            return _Advice(f"No {streams} have arrived for {duration}", ": check what sends them")
        case UnscoredUnits():
            causes = (text for flag, text in _UNSCORED_CAUSES.items() if evidence.causes & flag)
            return _Advice("Predictions go unscored", f": {'; '.join(causes)}", "configure")
        case _:
            assert_never(evidence)


def _build_factor_remedy(
    factor: StaleFactor, inspection: str, *, is_local: bool
) -> tuple[str, Action]:
    if factor.has_curve or (factor.suggested is None and factor.is_beyond_range):
        return f": {inspection} and fit the calibration again", "inspect"
    if factor.suggested is None and factor.is_overconfident:
        remedy = f", and no {factor.name} fixes this: {inspection}, or retrain the model"
        return remedy, "inspect" if is_local else "retrain"
    if factor.suggested is None:
        return f", with too few errors to fit a {factor.name} on: check the outcomes", "wait"
    change = f"{factor.name} {factor.suggested:g} in place of {factor.deployed:g}"
    if factor.may_be_uninformative and not is_local:
        return (
            ", and its predictions may have ceased to mean anything: check its inputs "
            f"before trying a provisional {change}",
            "inspect",
        )
    caveat = ", though this is provisional until more outcomes arrive" * factor.is_provisional
    if is_local:
        return f": {inspection}, whose own outcomes call for {change}{caveat}", "inspect"
    return f": deploy {change}{caveat}", "deploy"


def _build_shift_advice(shift: PredictionShift) -> _Advice:
    has_risen = shift.current > shift.baseline
    direction = "more confident" if has_risen == shift.is_confidence else "less confident"
    if shift.is_confidence:
        current, baseline = _format_percent(shift.current), _format_percent(shift.baseline)
        change = f"it expects {current} accuracy of itself, against {baseline}"
    else:
        change = (
            f"its intervals are {math.exp(shift.current - shift.baseline):.3g} times as wide as"
        )
    return _Advice(
        f"The model has become {direction} ({change} at first)",
        ": check whether its inputs have changed",
        direction=direction,
    )


def _describe_confidence(is_overconfident: bool) -> str:
    return "overconfident" if is_overconfident else "underconfident"


def _describe_offset(mean_residual: float) -> str:
    side = "above" if mean_residual > 0 else "below"
    return f"{abs(mean_residual):.1f} standard deviations {side} the forecasts"


def _describe_segments(labels: tuple[dict[str, str], ...], count: int) -> str:
    """Name the worst segment, which the summary's numbers describe, and count the others."""
    names = [
        ", ".join(f"{column} {value}" for column, value in label.items()) or "rows with no segment"
        for label in labels[:_MAX_NAMED_SEGMENTS]
    ]
    if count == 1:
        return f" on {names[0]}"
    more = f" and {count - _MAX_NAMED_SEGMENTS} more" if count > _MAX_NAMED_SEGMENTS else ""
    return f" on {names[0]} (also affected: {'; '.join(names[1:])}{more})"


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%" if fraction >= 1e-5 else "0%"
