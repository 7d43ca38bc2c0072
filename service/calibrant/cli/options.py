"""Declaration and parsing of command-line options."""

import json
from typing import Any

import typer

from calibrant.errors import Invalid

_LIST_SETTINGS = ("classes", "segment_by")


def declare_option(help_text: str, *flags: str, **arguments: Any) -> Any:
    """Return a `typer.Option` whose default value is omitted from --help."""
    return typer.Option(*flags, help=help_text, show_default=False, **arguments)


def parse_assignments(assignments: list[str] | None) -> dict[str, Any]:
    """Convert `--set` arguments such as `events.pooling=max` to a nested settings patch."""
    patch: dict[str, Any] = {}
    for assignment in assignments or ():
        path, separator, text = assignment.partition("=")
        if not separator:
            raise Invalid(
                f"--set expects NAME=VALUE, such as temperature=1.9; got {assignment[:80]!r}"
            )
        path = path.strip()
        # Split at the first dot only: a key such as `q_0.5` under `columns` contains one.
        *parents, name = path.split(".", 1)
        section = patch.setdefault(parents[0], {}) if parents else patch
        if not isinstance(section, dict):
            raise Invalid(f"--set assigns both {parents[0][:80]!r} and its field {name[:80]!r}")
        section[name] = _parse_value(path, text)
    return patch


def _parse_value(path: str, text: str) -> Any:
    """Parse `text` as JSON, or else keep it as a string. A list setting also accepts `a,b`."""
    if path.startswith("columns."):  # a column may be called `true` or `1.50`
        return None if text == "null" else text.strip('"')
    try:
        value = json.loads(text)
    except ValueError:
        value = text
    if path in _LIST_SETTINGS and not isinstance(value, list | None):
        return [item.strip(" '\"") for item in text.strip("[] ").split(",") if item]
    return value
