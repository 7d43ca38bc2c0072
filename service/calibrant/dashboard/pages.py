"""Renders the Jinja templates. Autoescaping prevents HTML injection from user-supplied text."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from calibrant.dashboard import figures, formatting, trends
from calibrant.dashboard.verdict import ALERT_TITLES, build_verdict, find_nearest_level
from calibrant.report import MonitorDetails, MonitorState, Scores, Summary, TaskName, format_rfc3339

PAGE_SIZE = 100
_STATE_ORDER: tuple[MonitorState, ...] = ("firing", "error", "warming", "ok")
_FACTOR_NAMES: dict[TaskName | None, str] = {
    "binary": "temperature",
    "multiclass": "temperature",
    "gaussian": "scale",
}


def render_overview_page(
    summaries: Sequence[Summary], *, url: str, state: str = "", search: str = "", page: int = 1
) -> str:
    """Render one page of the monitor list, sorted by `_STATE_ORDER` and then by name.

    Args:
        url: The service's base URL, for the curl commands that the page shows.
        state: Lists only monitors in this state, unless it is empty.
        search: Lists only monitors whose names contain this text, ignoring case.
        page: The page number, from 1.
    """
    matches = sorted(
        (
            summary
            for summary in summaries
            if state in ("", summary["state"]) and search.lower() in summary["name"].lower()
        ),
        key=lambda summary: (_STATE_ORDER.index(summary["state"]), summary["name"]),
    )
    state_counts = Counter(summary["state"] for summary in summaries)
    return _render_template(
        "overview.html",
        root="./",
        url=url,
        state_counts={name: state_counts[name] for name in _STATE_ORDER},
        monitors=matches[(page - 1) * PAGE_SIZE : page * PAGE_SIZE],
        has_next_page=len(matches) > page * PAGE_SIZE,
        state=state,
        search=search,
        page=page,
    )


def render_monitor_page(details: MonitorDetails, *, url: str) -> str:
    """Render a monitor's live page. `url` is the service's base URL, for curl commands."""
    return _render_template("monitor.html", root="../", url=url, **_build_monitor_context(details))


def render_standalone_page(details: MonitorDetails) -> str:
    """Render a monitor's page with its assets inlined, so that it needs no server or network."""
    static_directory = files(__package__) / "static"
    asset_paths = {
        "style": static_directory / "style.css",
        "script": static_directory / "dashboard.js",
        "plotly": files("plotly") / "package_data" / "plotly.min.js",
    }
    assets = {name: path.read_text(encoding="utf-8") for name, path in asset_paths.items()}
    return _render_template(
        "standalone.html", url=None, inline_assets=assets, **_build_monitor_context(details)
    )


def render_unavailable_page(reason: str) -> str:
    return _render_template("missing.html", root="../", reason=reason)


def render_sign_in_page(error: str | None = None) -> str:
    """Render a form that posts `token` to the relative URL `login`."""
    return _render_template("sign_in.html", root="./", error=error)


def _build_monitor_context(details: MonitorDetails) -> dict[str, Any]:
    report, timeline = details.report, trends.Timeline(details)
    factor_name = _FACTOR_NAMES.get(report["task"])
    is_classification = factor_name == "temperature"
    candidate_figures = [
        figures.build_reliability_figure(report["window"]),
        figures.build_coverage_figure(report["window"]),
        trends.build_score_trend(timeline),
        trends.build_factor_trend(timeline, factor_name) if factor_name else None,
        figures.build_risk_coverage_figure(details.risk, is_classification=is_classification),
    ]
    return {
        "report": report,
        "verdict": build_verdict(report),
        "factor_name": factor_name,
        "is_classification": is_classification,
        "deployed_factor": details.trend[-1]["deployed"] if details.trend else None,
        "figures": {figure.id: asdict(figure) for figure in candidate_figures if figure},
        "segments": [segment for segment in details.segments if segment["segment"]],
        "class_frequencies": _sort_class_frequencies(report["window"]),
        "alerts": details.alerts,
    }


def _sort_class_frequencies(window: Scores) -> list[tuple[str, float, float]]:
    """Return (class, expected, observed) frequencies, by decreasing absolute difference."""
    if not (frequencies := window.get("class_frequencies")):
        return []
    rows = zip(
        frequencies["classes"], frequencies["expected"], frequencies["observed"], strict=True
    )
    return sorted(rows, key=lambda row: -abs(row[1] - row[2]))


def _render_template(template: str, **context: Any) -> str:
    return _get_environment().get_template(template).render(context)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        format_count=formatting.format_count,
        format_percent=formatting.format_percent,
        format_level=formatting.format_level,
        format_number=formatting.format_number,
        format_score=formatting.format_score,
        format_time=formatting.format_time,
        format_segment=formatting.format_segment,
        format_rfc3339=format_rfc3339,
        quote_shell=shlex.quote,
    )
    environment.globals.update(
        missing_value=formatting.MISSING_VALUE,
        alert_titles=ALERT_TITLES,
        find_nearest_level=find_nearest_level,
        version=version("calibrant"),
    )
    return environment
