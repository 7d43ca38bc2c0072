"""Migrations of the parts `join` and `idempotency`."""

import numpy as np
from numpy.lib.recfunctions import require_fields

from calibrant.engine.state import State
from calibrant.store.migrations.fields import rename_fields

_JOIN_RENAMES_1 = {
    "head": "header",
    "head.rules": "config",
    "head.rules.timeout": "outcome_timeout",
    "head.rules.default": "default_outcome",
    "head.rules.limit": "max_pending",
    "head.rules.classes": "class_count",
    "head.now": "context",
    "head.now.epoch": "calibration_version",
    "head.tally": "counters",
    "head.tally.waiting": "pending_units",
    "head.tally.members": "event_steps",
    "head.tally.early": "early_outcomes",
    "head.tally.slots": "allocated_slots",
    "head.tally.event_rows": "allocated_events",
    "head.tally.seen": "history_inserts",
    "head.tally.serial": "last_sequence",
    "head.tally.shared_keys": "shared_key_matches",
    "head.tally.own_readings": "has_step_outcomes",
    "head.tally.moves": "emitted_transitions",
    "head.tally.signals": "emitted_cause_changes",
    "head.tally.mid_row": "is_row_incomplete",
    "head.tally.troubles": "unscored_causes",
    "head.tally.signalled": "emitted_causes",
    "head.tally.strays": "unmatched_streak",
    "head.tally.late_share": "late_step_rate",
    "head.tally.matched_at": "last_match_at",
    "head.tally.match_gap": "match_interval",
    "head.order": "ordering",
    "head.order.newest": "max_sequence",
    "head.order.mixed": "two_class_sequence",
    "head.order.mark": "checkpoint",
    "head.order.ahead": "blocking_count",
    "head.order.lateness": "max_lateness",
    "head.order.old_lateness": "previous_max_lateness",
    "head.order.lateness_since": "period_start",
    "head.order.run": "run_length",
    "head.order.run_steps": "run_step_count",
    "head.order.newest_class": "max_sequence_class",
    "head.order.run_surprise": "run_residual",
    "head.order.usual_surprise": "baseline_residual",
    "head.order.scored_at": "last_scored_at",
    "entries.since": "enqueued_at",
    "entries.serial": "sequence",
    "entries.epoch": "calibration_version",
    "entries.scored": "is_scored",
    "queue": "entry_links",
    "by_id": "id_index",
    "by_id.first": "bucket_head",
    "by_time": "time_index",
    "by_time.first": "bucket_head",
    "by_event": "event_index",
    "by_event.first": "bucket_head",
    "events.steps": "step_count",
    "events.quiet_since": "idle_since",
    "events.labels": "label_count",
    "events.label_total": "label_sum",
    "events.unlabelled": "unlabelled_count",
    "events.ended": "was_closed",
    "events.all_logits": "is_all_logits",
    "pooled": "accumulators",
    "pooled.total": "sum",
    "pooled.high": "max",
    "pooled.low": "min",
    "pooled.labelled": "labelled_value",
    "pooled.votes": "vote_count",
    "event_queue": "event_links",
    "seen": "history",
    "seen.digest": "checksum",
    "seen_index": "history_index",
    "seen_index.first": "bucket_head",
    "segments._segments": "segment_encoder",
    "segments._segments.count": "code_count",
    "segments._segments.index.first": "bucket_head",
    "segments._sources": "source_encoder",
    "segments._sources.count": "code_count",
    "segments._sources.index.first": "bucket_head",
    "segments._labels": "labels",
}
_IDEMPOTENCY_RENAMES_1 = {"count": "insert_count", "index.first": "bucket_head", "kept": "receipts"}
_NEW_HEADER_FIELDS_3 = {
    "config": [("max_entries", "i8"), ("max_events", "i8")],
    "counters": [
        ("crossed", "i8"),
        ("unmatched_cause", "i8"),
        ("id_conflict_streak", "i8"),
        ("misnumbering_votes", "i8"),
        ("last_row_at", "f8"),
    ],
    "ordering": [
        ("stall_timeout", "f8"),
        ("last_delay", "f8"),
        ("max_delay_change", "f8"),
        ("previous_max_delay_change", "f8"),
    ],
}
#: The kind of entry and the flag in `unscored_causes`, as schema 2 stored them.
_EARLY_OUTCOME_2, _UNMATCHED_OUTCOMES_2 = 4, 2


def upgrade_join_1(state: State) -> State:
    return dict(rename_fields(state, _JOIN_RENAMES_1))


def upgrade_join_2(state: State) -> State:
    old = state["header"].dtype
    dtype = [(name, old[name].descr + _NEW_HEADER_FIELDS_3.get(name, [])) for name in old.names]
    header, entries = require_fields(state["header"], np.dtype(dtype)), state["entries"].copy()
    header["counters"]["unmatched_cause"] = _UNMATCHED_OUTCOMES_2
    header["counters"]["last_row_at"] = header["context"]["uptime"]
    header["ordering"]["stall_timeout"] = 30.0
    entries["ts"][entries["kind"] == _EARLY_OUTCOME_2] = np.nan  # it was not stored
    return state | {"header": header, "entries": entries}


def upgrade_idempotency_1(state: State) -> State:
    return dict(rename_fields(state, _IDEMPOTENCY_RENAMES_1))
