"""Applies the monitor declarations in the config file: the settings under its `monitors` key.

The store keeps each declaration as it was last applied, and startup applies only the difference.
So a restart reverts no change that was made through the API, not even a deletion.
"""

import logging
from collections.abc import Mapping
from typing import Any, Protocol

import msgspec

from calibrant.errors import Conflict, Invalid, NotFound, Unavailable
from calibrant.settings import Settings
from calibrant.store.journal import Journal

log = logging.getLogger(__name__)

_METADATA_KEY_PREFIX = "preset/"

#: The declared settings, by monitor name.
type Declarations = Mapping[str, dict[str, Any]]


class ConfigureFunction(Protocol):
    async def __call__(self, name: str, settings: dict[str, Any], *, replace: bool) -> bool: ...


async def apply_declaration(
    name: str, declaration: dict[str, Any], journal: Journal, configure: ConfigureFunction
) -> None:
    """Apply the changes to `declaration`. A refused change raises, which aborts startup."""
    key, encoded = _METADATA_KEY_PREFIX + name, msgspec.json.encode(declaration)
    try:
        stored = await journal.get_metadata(key)
        old = msgspec.json.decode(stored) if stored else None
        if (new := msgspec.json.decode(encoded)) == old:
            return
        try:
            await configure(name, build_patch(old or {}, new), replace=False)
        except NotFound:
            await configure(name, new, replace=True)
        await journal.put_metadata(key, encoded)
    except (Conflict, Invalid) as refusal:
        raise type(refusal)(f"the config file's monitor {name!r}: {refusal}") from None
    except Unavailable as error:
        log.error("The config file's monitor %s is deferred to the next start: %s", name, error)


def build_patch(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Return the settings patch from `old` to `new`. A removed key is set to its default."""
    resolved = Settings.parse_mapping(new).model_dump(mode="json")
    patch: dict[str, Any] = {}
    for name in _find_changed_keys(old, new):
        if isinstance(section := resolved.get(name), dict):
            keys = _find_changed_keys(old.get(name) or {}, new.get(name) or {})
            if name == "window" and "size" in keys:
                keys.add("every")  # a patch of `size` alone would clear `every`
            removal = "" if name == "columns" else None  # null would switch a column off
            patch[name] = {key: section.get(key, removal) for key in keys}
        else:
            patch[name] = resolved.get(name)
    return patch


def _find_changed_keys(old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    return {key for key in {*old, *new} if old.get(key, ...) != new.get(key, ...)}
