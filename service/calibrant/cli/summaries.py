"""Formats replay and fit reports as lines of text for the terminal."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from calibrant.cli.terminal import format_table
from calibrant.report import Alert, FitReport, Report, Scores, TaskName

_SCORE_LABELS = {
    "n": "units",
    "effective_n": "effective units",
    "ece": "ECE",
    "ece_debiased": "ECE, debiased",
    "accuracy": "accuracy",
    "nll": "NLL",
    "brier": "Brier",
    "crps": "CRPS",
    "pinball": "pinball loss",
    "bias": "bias",
    "mae": "mean absolute error",
    "best_temperature": "best temperature",
    "best_scale": "best scale",
}
_FIT_SCORE_LABELS = {
    "ece": "ECE",
    "nll": "NLL",
    "brier": "Brier",
    "coverage": "coverage",
    "width": "width",
    "pinball": "pinball",
}
_HOLDOUT_TITLES = {"later": "On later units", "other_sources": "On other sources"}
#: By the name of a count in a report or a receipt, what happened to those rows.
_ROW_NOTICES = {
    "unmatched_outcomes": "outcomes that matched no prediction by `id`, `event` or `ts`",
    "conflicts": "conflicts with an earlier row of that `id`, `event` or `ts`, which stands",
    "duplicates": "rows that repeat an earlier one, and count only once",
    "expired": "predictions that expired without an outcome",
    "late": "steps that came after their event had ended, and were not scored",
    "crossed": "rows whose quantiles crossed, and were sorted",
}
_LINE_WIDTH = 88
_MAX_CALIBRATION_JSON_LENGTH = 400


def format_row_notices(counts: Mapping[str, Any]) -> Iterator[str]:
    """Yield a line for each kind of row that was not scored as it was written."""
    for name, description in _ROW_NOTICES.items():
        if count := counts.get(name):
            hint = "; if `id` only numbers the rows, use --set columns.id=null"
            yield f"{description}: {count:,}{hint if name == 'conflicts' else ''}"


def format_replay_report(report: Report) -> Iterator[str]:
    counts: Mapping[str, Any] = report["counts"]
    yield f"{report['name']} ({report['task']}): {report['state']}"
    yield ", ".join(
        f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count
    )
    for alert in report["alerts"]:
        yield ""
        yield from _format_alert(alert)
    if not counts["scored"]:
        yield ""
        if counts["conflicts"] or counts["unmatched_outcomes"]:
            yield "Nothing was scored: no outcome was joined to a prediction."
        else:
            yield "Nothing was scored: give an `outcome` column, or a file of --outcomes."
        return
    window, total = (_format_scores(s, report["task"]) for s in (report["window"], report["total"]))
    rows = [(label, window.get(label, "-"), total.get(label, "-")) for label in window | total]
    yield ""
    yield from format_table([("", "window", "total"), *rows])

    conformal, abstention = report["conformal"], report["abstention"]
    if conformal["coverage"] is not None:
        size_label = "set size" if report["task"] in ("binary", "multiclass") else "width"
        yield ""
        yield (
            f"Conformal answers covered {conformal['coverage']:.1%} against a target of "
            f"{conformal['target']:.1%}, with a mean {size_label} of "
            f"{_format_number(conformal['mean_size'])}."
        )
    if unbounded_count := conformal.get("unbounded"):
        yield f"{unbounded_count:,} conformal answers were unbounded, and count in no coverage."
    if report["settings"]["outcomes"]["default"] is not None:
        yield "Conformal answers could not adapt: outcomes.default scores units at the log's end."
    if abstention["threshold"] is not None and abstention["rate"] is not None:
        yield (
            f"Abstained on {abstention['rate']:.1%}; the error was "
            f"{_format_number(abstention['kept_error'])} on the rest, and "
            f"{_format_number(abstention['rejected_error'])} on those."
        )


def _format_alert(alert: Alert) -> Iterator[str]:
    time = f", {alert['started_at']}" if alert["started_at"] else ""
    yield (
        f"{alert['kind']} ({alert['severity']}, {alert['status']}) "
        f"at unit {alert['at_unit']:,}{time}"
    )
    yield from textwrap.wrap(
        alert["summary"], _LINE_WIDTH, initial_indent="  ", subsequent_indent="  "
    )


def _format_scores(scores: Scores, task: TaskName | None) -> dict[str, str]:
    """Return the scores that are not None, keyed by display label."""
    scores_by_name: Mapping[str, Any] = scores
    scores_by_label = {label: scores_by_name.get(name) for name, label in _SCORE_LABELS.items()}
    for level, coverage in scores.get("coverage", {}).items():
        scores_by_label[f"coverage at {level}"] = coverage
    texts = {label: _format_number(v) for label, v in scores_by_label.items() if v is not None}
    for level, fraction in scores.get("below", {}).items() if task == "quantile" else ():
        if fraction is not None:
            texts[f"outcomes below q_{level}"] = f"{fraction:.1%}"
    return texts


def format_fit_report(report: FitReport) -> Iterator[str]:
    yield from textwrap.wrap(
        f"{report['n']:,} {report['task']} units. {report['note']}", _LINE_WIDTH
    )
    entries: list[tuple[str, Mapping[str, Any]]] = [("as it is", report["before"])]
    entries += [(candidate["method"], candidate) for candidate in report["candidates"]]
    for holdout, title in _HOLDOUT_TITLES.items():
        results = [(method, entry[holdout]) for method, entry in entries if entry[holdout]]
        if results:
            _, first_scores = results[0]
            score_names = [name for name in _FIT_SCORE_LABELS if first_scores.get(name) is not None]
            header = (title, *(_FIT_SCORE_LABELS[name] for name in score_names))
            rows = [
                (method, *(_format_number(scores.get(name)) for name in score_names))
                for method, scores in results
            ]
            yield ""
            yield from format_table([header, *rows])
    if report["calibration"] and report.get("better"):
        calibration_json = json.dumps(report["calibration"])
        yield ""
        if len(calibration_json) > _MAX_CALIBRATION_JSON_LENGTH:
            calibration_json = "the `calibration` that --json prints"
        yield f"To deploy, PUT to /v1/monitors/NAME/calibration: {calibration_json}"


def _format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1_000 <= abs(value) < 1e12 else f"{value:.4g}"
