"""Detects outcomes that contradict their other keys.

Two files that each number their rows have equal ids for unrelated rows, which shows in their `ts`.
But an outcome's `ts` may also be the later time of its confirmation. The two differ in that the
`ts` of a misnumbered outcome is earlier, or identifies another prediction. That can also happen by
chance, for at most 1/e of the confirmations of a Poisson stream, so the majority decides.

An outcome is *live* if its `ts` is between the arrival of the pair's first row and the record time.
"""

import math

from calibrant.engine.join.keys import combine_hashes
from calibrant.engine.join.slots import store_history
from calibrant.engine.join.state import EARLY_OUTCOME, JoinState
from calibrant.engine.join.unscored import record_id_conflict
from calibrant.kernels.arrays import Struct
from calibrant.kernels.hash_index import find_slot
from calibrant.kernels.jit import inline, noinline

#: Bounds `misnumbering_votes`. The upper bound is final, since the outcomes past the last
#: prediction of a misnumbered file look like confirmations.
_MAX_VOTES = 20
_DAY_SECONDS = 86_400
#: How far a live row's `ts` may be from its arrival, for clock skew and buffering.
_MAX_SKEW_SECONDS = 300.0
#: A time key with this salt is in the history with the first inline outcome and its horizon.
_HORIZON_SALT = 2


@inline
def _identifies_prediction(state: JoinState, time_key: int) -> bool:
    """Return whether `time_key` matches one pending prediction, or one for each horizon."""
    slot = find_slot(state.time_index, time_key, 0)
    other_slot = find_slot(state.time_index, time_key, slot) if slot else 0
    is_same_segment = state.entries[slot]["segment"] == state.entries[other_slot]["segment"]
    return bool(slot != 0 and not (other_slot != 0 and is_same_segment))


@noinline
def check_id_conflict(state: JoinState, keys: Struct, ts: float, slot: int) -> bool:
    """Return whether a prediction and an outcome with equal ids are unrelated, by their `ts`.

    `keys` and `ts` are those of the new row, and `slot` holds the other. Either `ts` may be NaN.
    """
    header, entry = state.header[0], state.entries[slot]
    is_outcome_first = entry["kind"] == EARLY_OUTCOME
    prediction_ts, outcome_ts = (ts, entry["ts"]) if is_outcome_first else (entry["ts"], ts)
    counters, offset = header["counters"], outcome_ts - prediction_ts
    if not abs(offset) >= 1e-3:
        return False
    now = header["context"]["time"]  # 0 in a replay
    arrival = now - (header["context"]["uptime"] - entry["enqueued_at"])
    is_live = now > 0 and arrival - _MAX_SKEW_SECONDS <= outcome_ts <= now + _MAX_SKEW_SECONDS
    if is_live and prediction_ts <= arrival + _MAX_SKEW_SECONDS:
        return False  # `prediction_ts` is not a target time, so `outcome_ts` is a confirmation
    votes, is_numeric_id = counters["misnumbering_votes"], keys["is_numeric_id"]
    is_same_date = outcome_ts % _DAY_SECONDS == 0 and -_DAY_SECONDS < offset < 0
    is_earlier = offset < 0 and not is_same_date
    is_implausible = is_earlier and is_numeric_id and not is_live
    if abs(offset) < 1 and (outcome_ts % 1 == 0 or prediction_ts % 1 == 0):
        is_conflict = is_numeric_id and votes > 0  # one was rounded to seconds
    elif not (is_numeric_id or is_earlier):
        is_conflict = False
    elif (is_outcome_first or is_same_date) and not is_implausible:
        # This pair cannot vote: its `ts` may identify a later row.
        is_conflict = is_numeric_id and votes >= 0
    else:
        vote = 1 if is_implausible or _identifies_prediction(state, keys["time"]) else -1
        if votes < _MAX_VOTES:
            counters["misnumbering_votes"] = max(votes + vote, -_MAX_VOTES)
        is_conflict = (votes or vote) > 0
    if is_conflict:
        record_id_conflict(counters)
    return bool(is_conflict)


@noinline
def check_horizon_conflict(state: JoinState, keys: Struct, outcome: float) -> bool:
    """Return whether a forecast's inline `outcome` differs from another horizon's at its `ts`."""
    if state.header[0]["counters"]["shared_key_matches"]:
        slot = find_slot(state.history_index, keys["time"], 0)
        if slot:
            return bool(state.history[slot]["outcome"] != outcome)
    key = combine_hashes(keys["time"], _HORIZON_SALT)
    slot = find_slot(state.history_index, key, 0)
    if not slot:
        store_history(state, key, outcome, float(keys["horizon"]))
        return False
    first = state.history[slot]
    if first["checksum"] == keys["horizon"] and first["outcome"] != outcome:
        first["outcome"] = math.nan  # independent units share this `ts`
    return bool(not math.isnan(first["outcome"]) and first["outcome"] != outcome)
