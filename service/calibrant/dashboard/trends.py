"""Figures of a monitor's history, with its warnings marked."""

from bisect import bisect_left
from collections.abc import Callable
from datetime import datetime
from itertools import pairwise
from typing import Any

from calibrant.dashboard.figures import Figure, PlotlySpec, Series, build_axis, build_line
from calibrant.dashboard.formatting import format_level
from calibrant.dashboard.verdict import ALERT_TITLES, find_nearest_level
from calibrant.report import Block, MonitorDetails, Scores

_MAX_ALERT_MARKERS = 30


class Timeline:
    """The x axis that the trend figures share, with one point for each non-empty block.

    It shows `ts` if the blocks have one and their midpoints strictly increase, and otherwise the
    count of scored units.
    """

    def __init__(self, details: MonitorDetails) -> None:
        self.report = details.report
        self.blocks = [block for block in details.trend if block["scores"]["n"]]
        warnings = [alert for alert in details.alerts if alert["severity"] == "warning"]
        self._marked_alerts = warnings[:_MAX_ALERT_MARKERS]
        self._end_units = [block["first_unit"] + block["scores"]["n"] for block in self.blocks]
        has_times = all(block["span"]["from"] and block["span"]["to"] for block in self.blocks)
        midpoints = (_interpolate_time(block, 0.5) for block in self.blocks)
        self._is_time_axis = has_times and all(a < b for a, b in pairwise(midpoints))
        self.x = [self._interpolate_x(block, 0.5) for block in self.blocks]

    def extract_series(self, get_score: Callable[[Scores], Any]) -> Series:
        return [get_score(block["scores"]) for block in self.blocks]

    def build_trace(self, name: str, y: Series) -> PlotlySpec:
        return build_line(name, self.x, y) | {"mode": "lines+markers", "marker": {"size": 4}}

    def build_reference_line(self, name: str, y: float) -> PlotlySpec:
        return build_line(name, self.x, [y] * len(self.x), "--muted", dash="dot", width=1.5)

    def build_band(
        self, name: str, lows: Series, highs: Series, color: str, **style: Any
    ) -> list[PlotlySpec]:
        """Return two traces that fill the area between `lows` and `highs`, or none if unknown."""
        if all(value is None for value in lows):
            return []
        edge_options = {"hoverinfo": "skip", "connectgaps": True}
        lower_edge = build_line(name, self.x, lows, width=0, **style) | edge_options
        upper_edge = build_line(name, self.x, highs, width=0, **style) | edge_options
        return [
            lower_edge | {"showlegend": False},
            upper_edge | {"fill": "tonexty", "fillcolor": color},
        ]

    def build_layout(self, y_axis: PlotlySpec) -> PlotlySpec:
        """Return a layout with a labelled vertical line at each warning."""
        markers = [
            (self._convert_unit_to_x(alert["at_unit"]), ALERT_TITLES[alert["kind"]])
            for alert in self._marked_alerts
        ]
        vertical_line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1}
        label = {"yref": "paper", "y": 1, "yanchor": "bottom", "showarrow": False, "text": "alert"}
        return {
            "xaxis": build_axis("Time (UTC)" if self._is_time_axis else "Units scored"),
            "yaxis": y_axis,
            "hovermode": "x unified",
            "shapes": [
                vertical_line | {"x0": x, "x1": x, "line": {"color": "--firing", "width": 1.5}}
                for x, _ in markers
            ],
            "annotations": [
                label | {"x": x, "hovertext": title, "font": {"color": "--firing", "size": 11}}
                for x, title in markers
            ],
        }

    def _convert_unit_to_x(self, unit_index: int) -> str | int:
        block = self.blocks[min(bisect_left(self._end_units, unit_index), len(self.blocks) - 1)]
        fraction = min(1, (unit_index - block["first_unit"]) / block["scores"]["n"])
        return self._interpolate_x(block, fraction)

    def _interpolate_x(self, block: Block, fraction: float) -> str | int:
        if self._is_time_axis:
            return _interpolate_time(block, fraction).isoformat()
        return block["first_unit"] + round(fraction * block["scores"]["n"])


def _interpolate_time(block: Block, fraction: float) -> datetime:
    """Return the time at `fraction` of the span of `block`, which must not be empty."""
    start = datetime.fromisoformat(str(block["span"]["from"]))
    end = datetime.fromisoformat(str(block["span"]["to"]))
    return start + fraction * (end - start)


def build_score_trend(timeline: Timeline) -> Figure | None:
    """Plot the first score that the task has of ECE, coverage and mean absolute error."""
    if len(timeline.blocks) < 2:
        return None
    latest_scores = timeline.blocks[-1]["scores"]
    if "ece" in latest_scores:
        return _build_ece_trend(timeline)
    if level := find_nearest_level(latest_scores, timeline.report["conformal"]["target"]):
        return _build_coverage_trend(timeline, level)
    errors = timeline.extract_series(lambda scores: scores.get("mae"))
    y_axis = build_axis("Mean absolute error", rangemode="tozero", hoverformat=".3~g")
    return Figure(
        "trend",
        "Error over time",
        "This forecast states no interval. The conformal one widens as this error grows.",
        [timeline.build_trace("Mean absolute error", errors)],
        timeline.build_layout(y_axis),
    )


def build_factor_trend(timeline: Timeline, factor_name: str) -> Figure | None:
    """Plot each block's best and deployed `factor_name`: "temperature" or "scale"."""
    best = timeline.extract_series(lambda scores: scores.get(f"best_{factor_name}"))
    if len(best) < 2 or all(value is None for value in best):
        return None
    deployed = [block["deployed"] for block in timeline.blocks]
    tolerance = timeline.report["settings"]["alerts"]["tolerance"]
    lows, highs = (
        [value and value * ratio for value in deployed] for ratio in (1 / tolerance, tolerance)
    )
    y_axis = build_axis(
        factor_name.capitalize(),
        type="log",
        nticks=5,
        minorloglabels="complete",
        hoverformat=".3~g",
    )
    return Figure(
        "factor",
        f"Best and deployed {factor_name}",
        f"The {factor_name} that would have fitted each stretch. While it stays above the deployed "
        "one, the model is overconfident.",
        [
            *timeline.build_band("Tolerance", lows, highs, "--muted-fill", shape="vh"),
            build_line("Deployed", timeline.x, deployed, "--muted", shape="vh"),
            timeline.build_trace("Best", best),
        ],
        timeline.build_layout(y_axis),
    )


def _build_ece_trend(timeline: Timeline) -> Figure:
    eces = timeline.extract_series(lambda scores: scores.get("ece_debiased"))
    lows = timeline.extract_series(lambda scores: scores.get("ece_low"))
    highs = timeline.extract_series(lambda scores: scores.get("ece_high"))
    return Figure(
        "trend",
        "Calibration error over time",
        "The mean gap between confidence and accuracy (ECE), less its noise floor.",
        [
            *timeline.build_band("Likely range", lows, highs, "--accent-fill"),
            timeline.build_trace("ECE", eces),
        ],
        timeline.build_layout(build_axis("ECE", rangemode="tozero", hoverformat=".3f")),
    )


def _build_coverage_trend(timeline: Timeline, level: str) -> Figure:
    coverages = timeline.extract_series(lambda scores: scores["coverage"][level])
    lows = timeline.extract_series(lambda scores: scores.get("coverage_low", {}).get(level))
    highs = timeline.extract_series(lambda scores: scores.get("coverage_high", {}).get(level))
    return Figure(
        "trend",
        "Coverage over time",
        f"The share of outcomes inside the model's own {format_level(level)} interval.",
        [
            *timeline.build_band("Likely range", lows, highs, "--accent-fill"),
            timeline.build_reference_line("Stated", float(level)),
            timeline.build_trace("Coverage", coverages),
        ],
        timeline.build_layout(build_axis("Coverage", tickformat=".0%", hoverformat=".1%")),
    )
