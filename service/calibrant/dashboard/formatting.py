"""Formats numbers, times and segment labels for the pages. None becomes `MISSING_VALUE`."""

from collections.abc import Mapping
from datetime import datetime

MISSING_VALUE = "\N{EN DASH}"


def format_count(value: float | None) -> str:
    return MISSING_VALUE if value is None else f"{value:,.0f}"


def format_percent(value: float | None) -> str:
    return MISSING_VALUE if value is None else f"{value:.1%}"


def format_level(value: float | str) -> str:
    """Format a nominal level as a percentage without fixed decimals: 90%, 99.5%."""
    return f"{float(value) * 100:g}%"


def format_number(value: float | None) -> str:
    """Format a value of any magnitude to 3 significant digits; from 100 to 1e9, as an integer."""
    if value is None:
        return MISSING_VALUE
    return format_count(value) if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def format_score(value: float | None) -> str:
    """Format a score in [0, 1], such as the ECE."""
    return MISSING_VALUE if value is None else f"{value:.3f}"


def format_time(timestamp: str | None) -> str:
    """Format an RFC 3339 time in UTC to the minute."""
    if timestamp is None:
        return MISSING_VALUE
    time = datetime.fromisoformat(timestamp)
    return f"{time.day} {time:%b %Y, %H:%M} UTC"


def format_segment(labels: Mapping[str, str]) -> str:
    return ", ".join(f"{column} {value}" for column, value in labels.items()) or "all rows"
