"""Describes the stored layout: each part's fields and types, and those of the journal records.

    python -m tests.upgrade.layout

writes the description for a new `FORMAT`. It never replaces one.
"""

import json
from typing import get_args

import msgspec
import numpy as np

from calibrant.engine.alert import delivery, incidents
from calibrant.engine.records import Record
from calibrant.engine.state import describe_fields
from calibrant.report import Alert
from calibrant.store.journal import FORMAT
from tests.support.engine import MonitorDriver
from tests.upgrade import scenario
from tests.upgrade.write_fixtures import FIXTURES

LAYOUT_PATH = FIXTURES / f"layout-{FORMAT}.json"


def describe_state(state, path):
    """Yield the path and type of each leaf. A JSON value's type may vary, so it has none."""
    if isinstance(state, dict) and state:
        for key, value in state.items():
            yield from describe_state(value, f"{path}.{key}")
    elif isinstance(state, np.ndarray):
        yield path, f"{state.ndim}-d {json.dumps(describe_fields(state.dtype), sort_keys=True)}"
    else:
        yield path, state if path.endswith(".schema_version") else None


def describe_layout():
    layout = {}
    for name, settings in scenario.SETTINGS.items():
        driver = MonitorDriver(**settings)
        driver.post_rows(scenario.simulate_rows(name, 0, 1))
        for part, state in driver.monitor.dump_state().items():
            layout.update(describe_state(state, part))
    structs = [*get_args(Record.__value__), *get_args(delivery.Change.__value__)]
    for struct in structs:
        fields = msgspec.structs.fields(struct)
        structs += [
            nested
            for field in fields
            for nested in (field.type, *get_args(field.type))
            if isinstance(nested, msgspec.StructMeta)
        ]
        name = struct.__struct_config__.tag or struct.__name__
        layout[f"journal.{name}"] = " ".join(sorted(field.encode_name for field in fields))
    for typed_dict in (Alert, delivery.ReceiverQueue, incidents.Incident):
        layout[f"json.{typed_dict.__name__}"] = " ".join(sorted(typed_dict.__annotations__))
    return layout


if __name__ == "__main__":
    with LAYOUT_PATH.open("x") as file:
        print(json.dumps(describe_layout(), indent=0, sort_keys=True), file=file)
