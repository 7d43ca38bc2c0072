"""Validated columns: the only form in which rows reach the engine.

The field names of these structs are part of the journal format.
"""

import msgspec
import numpy as np

from calibrant.kernels.arrays import Bools, Bytes, Floats, Int32s
from calibrant.report import TaskName


class Text(msgspec.Struct, frozen=True):
    """A text column laid out as in Arrow: row i is ``data[offsets[i]:offsets[i + 1]]``, in UTF-8.

    An empty string means that the row has no value.
    """

    offsets: Int32s
    data: Bytes

    def __getitem__(self, row: int) -> str:
        return self.data[self.offsets[row] : self.offsets[row + 1]].tobytes().decode()


class Layout(msgspec.Struct, frozen=True):
    """The meaning of the `width` columns of `Rows.values`, set by a monitor's first prediction.

    ==========  =======================================================
    binary      the positive class (a posted pair is reduced to that)
    multiclass  one column per class; probabilities sum to 1
    gaussian    mean, std
    quantile    one column per level; `levels` and values ascend
    interval    lower, upper
    point       point
    ==========  =======================================================
    """

    task: TaskName
    width: int
    levels: tuple[float, ...] = ()

    @property
    def class_count(self) -> int:
        """The number of classes, or 0 for a numeric task."""
        return max(self.width, 2) if self.task in ("binary", "multiclass") else 0


class Rows(msgspec.Struct, frozen=True, kw_only=True):
    """Predictions, outcomes or both, in order. Arrays are writable and contiguous.

    Attributes:
        layout: None if there are no prediction columns.
        values: Shape (rows, `layout.width`). A row that is NaN or has width 0 has no prediction.
        is_logit: Whether each row of `values` holds logits.
        outcome: A class index or a number; NaN if absent.
        ts: Unix seconds; NaN if absent.
        end: Whether the row closes its event.
        id, source, event, segment, horizon: The key columns, each None if no row has it.
        classes: The names in ``prob_<name>`` columns, if the settings have no `classes`.
    """

    layout: Layout | None
    values: Floats
    is_logit: Bools
    outcome: Floats
    ts: Floats
    end: Bools
    id: Text | None = None
    source: Text | None = None
    event: Text | None = None
    segment: Text | None = None
    horizon: Text | None = None
    classes: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self.outcome)


NO_ROWS = Rows(
    layout=None,
    values=np.empty((0, 0)),
    is_logit=np.empty(0, np.bool_),
    outcome=np.empty(0),
    ts=np.empty(0),
    end=np.empty(0, np.bool_),
)
