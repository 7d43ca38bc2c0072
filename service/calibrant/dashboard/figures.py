"""Plotly figures as plain data. A builder returns None if the monitor has no data for its figure.

A colour is the name of a CSS variable, which `dashboard.js` resolves, so figures follow the theme.
Plotly interprets markup in labels, so user-supplied text must never go into a figure.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from calibrant.dashboard.formatting import format_count, format_number
from calibrant.report import RiskCoverage, Scores

#: A Plotly trace, axis or layout.
type PlotlySpec = dict[str, Any]
type Series = list[float | None]
#: A nominal value, the observed value, and the bounds of the observed value's 95% interval.
type CalibrationPoint = tuple[float | None, float | None, float | None, float | None]


@dataclass(frozen=True)
class Figure:
    id: str
    title: str
    caption: str
    data: list[PlotlySpec]
    layout: PlotlySpec = field(default_factory=dict)


def build_axis(title: str, **options: Any) -> PlotlySpec:
    return {"title": {"text": title}, **options}


def build_line(
    name: str, x: list[Any], y: list[Any], color: str = "--accent", **style: Any
) -> PlotlySpec:
    return {
        "name": name,
        "x": x,
        "y": y,
        "mode": "lines",
        "line": {"color": color, "width": 2, **style},
    }


def build_reliability_figure(window: Scores) -> Figure | None:
    bins = [bin_ for bin_ in window.get("reliability") or [] if bin_["count"]]
    if not bins:
        return None
    count_bars = {
        "name": "Units",
        "x": [(bin_["lower"] + bin_["upper"]) / 2 for bin_ in bins],
        "y": [bin_["count"] for bin_ in bins],
        "width": 0.9 * (bins[0]["upper"] - bins[0]["lower"]),
        "hovertemplate": "%{y:,} units<extra></extra>",
    }
    points = [(bin_["confidence"], bin_["accuracy"], bin_["low"], bin_["high"]) for bin_ in bins]
    return Figure(
        "reliability",
        "Reliability",
        "Below the diagonal the model is overconfident, and above it underconfident.",
        *_build_calibration_plot(points, count_bars, bins[0]["lower"], "Confidence", "Accuracy"),
    )


def build_coverage_figure(window: Scores) -> Figure | None:
    coverages = {
        level: coverage
        for level, coverage in (window.get("coverage") or {}).items()
        if coverage is not None
    }
    if not coverages:
        return None
    lows, highs = window.get("coverage_low") or {}, window.get("coverage_high") or {}
    levels = [float(level) for level in coverages]
    width_bars = {
        "name": "Width",
        "x": levels,
        "y": [window["width"][level] for level in coverages],
        "width": 0.02,
        "hovertemplate": "Mean width %{y:.3~g}<extra></extra>",
    }
    points = [
        (float(level), coverage, lows.get(level), highs.get(level))
        for level, coverage in coverages.items()
    ]
    return Figure(
        "coverage",
        "Coverage and width",
        "Below the diagonal, intervals are too narrow or off centre.",
        *_build_calibration_plot(points, width_bars, min(levels) - 0.1, "Stated level", "Coverage"),
    )


def build_risk_coverage_figure(
    curve: RiskCoverage | None, *, is_classification: bool
) -> Figure | None:
    if curve is None or len(curve["coverage"]) < 2:
        return None
    y_title, y_format = (
        ("Error rate", ".1~%") if is_classification else ("Mean absolute error", ".3~g")
    )
    trace = build_line(y_title, curve["coverage"], curve["risk"]) | {
        "fill": "tozeroy",
        "fillcolor": "--accent-fill",
        "customdata": curve["threshold"],
        "hovertemplate": f"Keep %{{x:.0%}}: error %{{y:{y_format}}}<br>"
        "Threshold %{customdata:.3~g}<extra></extra>",
    }
    return Figure(
        "risk",
        "Risk and coverage",
        f"The error among the most certain of the last {format_count(curve['n'])} units. The more "
        f"it climbs, the more abstaining helps. Area {format_number(curve['area'])}.",
        [trace],
        {
            "xaxis": build_axis("Share of units kept", tickformat=".0%", range=[0, 1.02]),
            "yaxis": build_axis(y_title, tickformat=y_format, rangemode="tozero"),
            "showlegend": False,
        },
    )


def _build_calibration_plot(
    points: Sequence[CalibrationPoint], bars: PlotlySpec, x_min: float, x_title: str, y_title: str
) -> tuple[list[PlotlySpec], PlotlySpec]:
    """Return the traces and layout of `points` against y = x, with `bars` in a subplot below."""
    nominal, observed, lows, highs = (list(column) for column in zip(*points, strict=True))
    observed_trace = build_line("Observed", nominal, observed) | {
        "mode": "lines+markers",
        "marker": {"size": 7},
        "error_y": {
            "array": _subtract_series(highs, observed),
            "arrayminus": _subtract_series(observed, lows),
            "color": "--accent",
            "thickness": 1.2,
            "width": 3,
        },
        "hovertemplate": f"{x_title} %{{x:.1%}}<br>{y_title} %{{y:.1%}}<extra></extra>",
    }
    diagonal = build_line("Calibrated", [x_min, 1], [x_min, 1], "--muted", dash="dot", width=1.5)
    bar_style = {"type": "bar", "yaxis": "y2", "marker": {"color": "--bar"}, "showlegend": False}
    return [diagonal | {"hoverinfo": "skip"}, observed_trace, bars | bar_style], {
        "xaxis": build_axis(x_title, tickformat=".0%", range=[x_min - 0.01, 1.02], anchor="y2"),
        "yaxis": build_axis(y_title, tickformat=".0%", domain=[0.28, 1]),
        "yaxis2": build_axis(bars["name"], domain=[0, 0.2], nticks=3),
    }


def _subtract_series(left: Series, right: Series) -> Series:
    return [None if a is None or b is None else a - b for a, b in zip(left, right, strict=True)]
