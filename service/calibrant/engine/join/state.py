"""The join's state, as the arrays that its kernels operate on.

Fields named `*_at` or `*_since` are uptimes. A *sequence* is a step's number in prediction order,
from 1. An outcome of NaN means that there is none.
"""

from typing import NamedTuple

import numpy as np

from calibrant.kernels.arrays import Bools, Floats, Int32s, Structs

# The kinds of entry. Each is also the number of the queue that holds the entries of that kind.
FREE = 0
#: A unit in the reorder queue: either pending, or scored and held behind a pending one.
ORDERED = 1
#: A pending unit that the watermark has passed, so that it no longer blocks later units.
SKIPPED = 2
#: A step of an event, stored so that an outcome can match its id or time.
EVENT_STEP = 3
#: An outcome that arrived before its prediction.
EARLY_OUTCOME = 4
KIND_COUNT = 5

# The queues in `event_links`. Open events are in order of `idle_since`.
FREE_EVENTS, OPEN_EVENTS = range(2)
EVENT_QUEUE_COUNT = 2

# The values of `events.pooling`.
MEAN, MAX, LAST, LEARNED, UNPOOLED = range(5)
POOLING_CODES = {"mean": MEAN, "max": MAX, "last": LAST, "learned": LEARNED, "none": UNPOOLED}

# The statuses of a row. OUTCOME_CONFLICT is an accepted prediction that contradicts an outcome.
ACCEPTED, DUPLICATE, CONFLICT, LATE, UNMATCHED, OUTCOME_CONFLICT = range(6)

ENTRY = np.dtype(
    [
        ("ts", "f8"),  # NaN for an early outcome without one
        ("enqueued_at", "f8"),  # the start of its `outcome_timeout`
        ("outcome", "f8"),
        ("sequence", "i8"),  # of the unit's last step
        ("event", "i4"),  # an event's row in `events`; an EVENT_STEP's parent slot; otherwise 0
        ("source", "i4"),
        ("calibration_version", "i4"),
        ("segment", "i2"),
        ("kind", "u1"),
        ("is_logit", "?"),
        ("is_scored", "?"),
    ]
)

#: A *label* is the outcome of one step, as opposed to an outcome for the whole event.
EVENT = np.dtype(
    [
        ("slot", "i8"),
        ("step_count", "i8"),
        ("idle_since", "f8"),  # the start of its `event_timeout`
        ("label_count", "i8"),
        ("label_sum", "f8"),
        ("last_label", "f8"),  # of the labelled step with the greatest `ts`
        ("last_label_ts", "f8"),
        ("unlabelled_count", "i8"),  # EVENT_STEP entries without a label
        ("is_open", "?"),
        ("was_closed", "?"),  # if so, it reopens only to wait for more labels
        ("is_all_logits", "?"),
    ],
    align=True,
)

#: Statistics over one event's steps, of one class's probability or one column of a forecast.
ACCUMULATOR = np.dtype(
    [
        ("sum", "f8"),
        ("max", "f8"),
        ("min", "f8"),
        ("labelled_value", "f8"),  # numeric tasks: the sum, or the LAST, of the labelled steps
        ("vote_count", "i8"),  # labels of this class
        ("last_vote", "i8"),  # the `votes` counter at the latest of them, to break ties
    ]
)

#: What is retained about a key after its slot is freed.
HISTORY_ENTRY = np.dtype([("outcome", "f8"), ("checksum", "f8")])

CONFIG = np.dtype(
    [
        ("outcome_timeout", "f8"),
        ("event_timeout", "f8"),
        ("default_outcome", "f8"),
        ("max_pending", "i8"),  # limits pending units, held units, steps and early outcomes, each
        ("max_entries", "i8"),  # limits all four together, by their bytes
        ("max_events", "i8"),  # likewise
        ("class_count", "i8"),  # 0 for a numeric task
        ("pooling", "i8"),
    ]
)

#: The values that apply to the record being processed.
CONTEXT = np.dtype([("time", "f8"), ("uptime", "f8"), ("calibration_version", "i8")])

COUNTERS = np.dtype(
    [
        # Numbers of rows.
        ("predictions", "i8"),
        ("scored", "i8"),
        ("pending", "i8"),
        ("expired", "i8"),
        ("late", "i8"),
        ("duplicates", "i8"),
        ("conflicts", "i8"),
        ("unmatched", "i8"),
        ("outcomes", "i8"),
        ("crossed", "i8"),  # accepted predictions whose quantiles had to be sorted
        # Current numbers of entries and events.
        ("pending_units", "i8"),
        ("held", "i8"),  # units that are scored but not yet released
        ("event_steps", "i8"),
        ("early_outcomes", "i8"),
        ("open_events", "i8"),
        ("events", "i8"),
        # Cumulative.
        ("allocated_slots", "i8"),  # the high-water mark of `entries`
        ("allocated_events", "i8"),  # the high-water mark of `events`
        ("history_inserts", "i8"),
        ("last_sequence", "i8"),
        ("units", "i8"),  # scored units
        ("votes", "i8"),  # class labels of event steps
        ("shared_key_matches", "i8"),  # outcomes matched by a key that many predictions can share
        ("has_step_outcomes", "i8"),  # whether numeric labels have been seen to be per step
        # The progress of the current `run_join` call.
        ("emitted_transitions", "i8"),
        ("emitted_cause_changes", "i8"),
        ("is_row_incomplete", "i8"),  # whether the output filled up in the middle of a row
        # Why units go unscored.
        ("unscored_causes", "i8"),  # bit flags
        ("emitted_causes", "i8"),  # `unscored_causes` as last emitted
        ("unmatched_streak", "i8"),  # unmatched outcomes since the last match
        ("unmatched_cause", "i8"),  # the flag that describes the last unmatched outcome
        ("id_conflict_streak", "i8"),  # outcomes not joined for their `ts` since the last match
        ("misnumbering_votes", "i8"),  # see `conflicts.py`
        ("matches", "i8"),
        ("last_row_at", "f8"),
        ("late_step_rate", "f8"),
        ("last_match_at", "f8"),
        ("match_interval", "f8"),  # a decaying maximum of the duration of unmatched streaks
    ]
)

#: The state of `watermark.py`, `stall.py` and `single_class.py`.
ORDERING = np.dtype(
    [
        ("max_sequence", "i8"),  # among scored units
        ("two_class_sequence", "i8"),  # the sequence that outcomes of two classes have reached
        ("checkpoint", "i8"),  # `max_sequence` at the last watermark update
        ("watermark", "i8"),  # pending units up to this sequence are skipped
        ("blocking_count", "i8"),  # pending units of kind ORDERED
        # A unit's lateness is `max_sequence` minus its sequence, when it is scored.
        ("last_lateness", "i8"),
        ("max_lateness", "i8"),  # in the current period
        ("previous_max_lateness", "i8"),  # in the previous period
        ("period_start", "i8"),  # a sequence
        # The run: the most recently scored units, as long as their outcomes are of one class.
        ("run_length", "i8"),
        ("run_step_count", "i8"),
        ("run_start", "i8"),  # a sequence
        ("max_sequence_class", "f8"),  # the outcome of the unit at `max_sequence`
        ("run_class", "f8"),
        ("run_residual", "f8"),  # the sum of 1 - p(run_class): the expected count of other classes
        ("baseline_residual", "f8"),  # a decaying maximum of earlier runs' `run_residual`
        ("last_scored_at", "f8"),
        ("stall_timeout", "f8"),  # from `last_scored_at`
        # A unit's delay is the uptime from its last step until it is scored.
        ("last_delay", "f8"),
        ("max_delay_change", "f8"),  # between consecutively scored units, in the current period
        ("previous_max_delay_change", "f8"),
    ]
)

HEADER = np.dtype(
    [("config", CONFIG), ("context", CONTEXT), ("counters", COUNTERS), ("ordering", ORDERING)]
)


class JoinState(NamedTuple):
    """The arrays of a `Join`. A slot indexes `entries`, `values`, `entry_links` and three indexes.

    Attributes:
        header: One `HEADER`, which holds all the scalars.
        entries: An `ENTRY` for each slot. The first `KIND_COUNT` slots are queue sentinels.
        values: Shape (slots, width): the raw prediction; for an event, that of its latest step.
        entry_links: One queue of slots for each kind of entry, oldest first.
        id_index: Steps by id key. It also holds early outcomes, by whichever key they have.
        time_index: Steps by time key.
        event_index: By event key, an event and then its steps; only the steps if UNPOOLED.
        events: An `EVENT` for each event row. The first `EVENT_QUEUE_COUNT` rows are sentinels.
        accumulators: Shape (event rows, class count or width), of `ACCUMULATOR`.
        event_links: The queues of event rows.
        history: A ring buffer of `HISTORY_ENTRY`, to detect duplicates, conflicts and late steps.
        history_index: The slots of `history` by key.
    """

    header: Structs
    entries: Structs
    values: Floats
    entry_links: Structs
    id_index: Structs
    time_index: Structs
    event_index: Structs
    events: Structs
    accumulators: Structs
    event_links: Structs
    history: Structs
    history_index: Structs


class KeyedRows(NamedTuple):
    """The columns of `Rows`, with `ROW_KEYS`. `segment` is -1 for a row without a prediction."""

    keys: Structs
    values: Floats
    is_logit: Bools
    outcome: Floats
    ts: Floats
    end: Bools
    segment: Int32s
    source: Int32s
