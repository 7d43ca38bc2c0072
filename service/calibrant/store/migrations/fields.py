"""Renaming fields in stored state."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def rename_fields(value: Any, renames: Mapping[str, str]) -> Any:
    """Return `value` with dict keys and struct fields renamed. Array data is not copied.

    Args:
        value: A dict or a structured array, with either nested in it to any depth.
        renames: The new name of each field, by its dotted path of old names. For example,
            ``{"a": "x", "a.b": "y"}`` turns ``{"a": {"b": 1}}`` into ``{"x": {"y": 1}}``.

    Raises:
        KeyError: If a path does not exist.
    """
    if not renames:
        return value
    if isinstance(value, np.ndarray):
        return value.view(rename_fields(value.dtype, renames))
    names = list((value.names or ()) if isinstance(value, np.dtype) else value)
    if missing := {path.partition(".")[0] for path in renames} - {*names}:
        raise KeyError(f"cannot rename {sorted(missing)}: the stored fields are {names}")
    renamed = {
        renames.get(name, name): rename_fields(value[name], _select_nested_renames(renames, name))
        for name in names
    }
    if not isinstance(value, np.dtype):
        return renamed
    offsets = [value.fields[name][1] for name in names] if value.fields else []
    formats = list(renamed.values())
    return np.dtype(
        {"names": list(renamed), "formats": formats, "offsets": offsets, "itemsize": value.itemsize}
    )


def _select_nested_renames(renames: Mapping[str, str], name: str) -> dict[str, str]:
    prefix = f"{name}."
    return {p.removeprefix(prefix): new for p, new in renames.items() if p.startswith(prefix)}
