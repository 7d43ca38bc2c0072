"""Saving and restoring the engine's parts by field name."""

from typing import Any, ClassVar

import numpy as np
from numpy.lib.recfunctions import assign_fields_by_name

from calibrant.kernels.arrays import Structs, allocate_zeros

#: Nested dicts and lists of JSON values and numpy arrays. Dict keys are strings.
type State = dict[str, Any]


class Persistent:
    """An object whose state is the attributes named in `persistent_fields`.

    Each attribute is an array, a JSON value or another `Persistent`, and is stored under its name
    without a leading underscore. To restore an object, construct it as before and call
    `load_state`. A dumped state shares its arrays with the object: encode it before the next
    record is applied, and do not modify those arrays in a query.

    Attributes:
        schema_version: Set by the classes that are top-level parts of a snapshot. It covers their
            nested objects too. Any change to what is stored needs a new version and a migration.
    """

    schema_version: ClassVar[int]
    persistent_fields: ClassVar[tuple[str, ...]] = ()

    def dump_state(self) -> State:
        values = {name.lstrip("_"): getattr(self, name) for name in self.persistent_fields}
        return {
            name: value.dump_state() if isinstance(value, Persistent) else value
            for name, value in values.items()
        }

    def load_state(self, state: State) -> None:
        """Restore a state that has already been migrated to the current schema."""
        for name in self.persistent_fields:
            current, stored = getattr(self, name), state[name.lstrip("_")]
            if isinstance(current, Persistent):
                current.load_state(stored)
            elif isinstance(current, np.ndarray):
                setattr(self, name, _convert_array(stored, current.dtype))
            else:
                setattr(self, name, stored)


def describe_fields(dtype: np.dtype[Any]) -> Any:
    """Return a dtype's field names, types and shapes, without their order or padding."""
    if dtype.names:
        return {name: describe_fields(dtype[name]) for name in dtype.names}
    return [describe_fields(dtype.base), *dtype.shape] if dtype.shape else dtype.name


def _convert_array(stored: Structs, dtype: np.dtype[Any]) -> Structs:
    """Return `stored` with exactly `dtype`, matching struct fields by name."""
    if stored.dtype == dtype:
        # numba dispatches faster on the identical dtype object than on an equal one.
        return stored.view(dtype)
    found, expected = describe_fields(stored.dtype), describe_fields(dtype)
    if found != expected:
        raise ValueError(f"a stored array has the fields {found}, but {expected} are expected")
    converted = allocate_zeros(stored.shape, dtype)
    assign_fields_by_name(converted, stored)
    return converted
