"""Recognises, by content, the rows of a file that a monitor's checkpoints say were sent before.

A *version* is a file's content at one send. Its checkpoint's name is a `VERSION` struct, and its
count says how many of the version's rows, in time order, the monitor has.

- A file *continues* a version if it starts or ends with all of that version's rows, which are then
  not posted again. Versions that continue one another share a `log_id`.
- A file *overlaps* a version if it only has some of its anchors. Its rows are all posted.

In both cases it takes the version's `id_salt`, so that equal rows get equal ids.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from calibrant.engine.rows import Rows
from calibrant.errors import Invalid
from calibrant.kernels.arrays import Bools, Structs
from calibrant.offline.order import compute_time_order
from calibrant.offline.row_hashes import (
    ANCHOR_COUNT,
    Hashes,
    combine_hashes,
    hash_chunks,
    hash_runs,
    hash_text,
    round_to_bits,
)

#: `digest` covers the rows without their outcomes, so that those can be filled in later.
#: `is_distinctive` is set if no other file has the same predictions by chance.
VERSION = np.dtype(
    [
        *((name, "<u8") for name in ("log_id", "id_salt", "digest", "outcome_digest", "name")),
        ("anchors", "<u8", ANCHOR_COUNT),
        ("row_count", "<i8"),
        ("is_labelled", "?"),
        ("is_distinctive", "?"),
    ]
)
_CHECKPOINT_NAME = re.compile(rf"send:([0-9a-f]{{{2 * VERSION.itemsize}}})")
#: Another file may start with fewer rows than this by chance.
_MIN_DISTINCTIVE_ROWS = 8
#: Earlier versions of a log are kept up to this number, so that a stale copy is recognised.
_MAX_EARLIER_VERSIONS = 8


class SentVersions:
    """The versions among a monitor's `checkpoints`. Each log can be claimed by only one file."""

    def __init__(self, checkpoints: Mapping[str, int]) -> None:
        matches = list(filter(None, map(_CHECKPOINT_NAME.fullmatch, checkpoints)))
        self.versions = np.frombuffer(b"".join(bytes.fromhex(m[1]) for m in matches), VERSION)
        self.sent_counts = np.array([checkpoints[match[0]] for match in matches], np.int64)
        self.is_unclaimed = np.ones(len(matches), bool)
        self.claimed_log_ids: set[int] = set()

    def claim_log(self, log_id: int) -> Bools:
        """Return the mask of the log's versions."""
        is_in_log: Bools = self.versions["log_id"] == log_id
        self.is_unclaimed &= ~is_in_log
        self.claimed_log_ids.add(log_id)
        return is_in_log


class FileFingerprint:
    """What a monitor has of one file. The arrays have one element for each row, in file order.

    Raises `Invalid` if the rows that the monitor has cannot be told from the new ones.

    Attributes:
        is_sent: Whether the monitor has the prediction.
        is_current: Whether it also has the outcome that the row has now.
        row_ids: The id to send for a row that has none.
        is_overlapping: Whether the monitor may have rows that are not `is_sent`, which only their
            ids deduplicate.
        checkpoint_name: That of the file's present version.
        obsolete_names: The checkpoints to delete once that version is sent in full.
    """

    def __init__(self, name: str, chunks: Iterable[Rows], sent: SentVersions) -> None:
        self.name = name
        rows = hash_chunks(chunks)
        value_hashes, key_hashes, row_hashes, has_id, outcomes, self.times = rows
        row_count = len(row_hashes)
        has_key = has_id | ~np.isnan(self.times)
        self._has_key, self._has_only_ids = bool(has_key.any()), bool(has_id.all())
        #: One date on every row does not identify a file.
        self._has_varied_keys = self._has_key and bool((key_hashes != key_hashes[0]).any())
        # Rows with a `ts` or an `id` are the same rows in any order; others are not.
        positions = np.where(has_key, 0, np.arange(row_count)).astype(np.uint64)
        terms = combine_hashes(row_hashes, positions)
        digests = np.cumulative_sum(terms, dtype=np.uint64, include_initial=True)
        terms = combine_hashes(terms, round_to_bits(outcomes))
        outcome_digests = np.cumulative_sum(terms, dtype=np.uint64, include_initial=True)

        self._version = version = np.zeros(1, VERSION)[0]
        version["row_count"], version["is_labelled"] = row_count, not np.isnan(outcomes).any()
        version["digest"], version["outcome_digest"] = digests[-1], outcome_digests[-1]
        version["name"] = hash_text(PurePath(name).name)
        runs, version["anchors"] = hash_runs(rows, np.ones(row_count, bool), self._has_key)
        version["is_distinctive"] = version["anchors"].any() or (
            _MIN_DISTINCTIVE_ROWS <= row_count == len(np.unique(value_hashes))
        )

        self.is_sent, self.is_current = np.zeros((2, row_count), bool)
        is_excluded = self._continue_log(sent, digests, outcome_digests)
        del terms, digests, outcome_digests  # lowers peak memory
        occurrences = _count_occurrences(row_hashes, self.is_sent)
        if self.is_sent.any():
            runs, _ = hash_runs(rows, ~self.is_sent, self._has_key)
        if len(runs) and len(sent.versions):
            has_repeats = bool(occurrences[~has_key & ~self.is_sent].any())
            self._match_anchors(sent.versions[~is_excluded], runs, has_repeats)
        self.checkpoint_name = _format_checkpoint_name(version)
        self.row_ids = combine_hashes(combine_hashes(row_hashes, version["id_salt"]), occurrences)

    def _continue_log(self, sent: SentVersions, digests: Hashes, outcome_digests: Hashes) -> Bools:
        """Claim the log that the file continues, or a new one, and mark its rows as sent.

        Return the mask of versions whose predictions the file starts or ends with, and that are
        in its own log, in that of another file of this send, or unrelated.
        """
        version, versions, row_count = self._version, sent.versions, len(self.times)
        lengths = versions["row_count"].clip(0, row_count)
        starts = np.where(digests[lengths] == versions["digest"], 0, row_count - lengths)
        stops = starts + lengths
        is_contained: Bools = digests[stops] - digests[starts] == versions["digest"]
        has_same_name = versions["name"] == version["name"]
        has_same_outcomes = (
            outcome_digests[stops] - outcome_digests[starts] == versions["outcome_digest"]
        )
        is_distinctive = versions["is_distinctive"]
        has_keys = self._has_varied_keys
        is_copy = (lengths == row_count) | (has_keys & (lengths >= _MIN_DISTINCTIVE_ROWS))
        # Other outcomes suggest another file, so a match then needs two kinds of evidence.
        evidence = np.sum(
            [has_same_name, is_distinctive, ~versions["is_labelled"], has_same_name & has_keys], 0
        )
        is_continued = is_contained & np.where(
            has_same_outcomes, has_same_name | is_distinctive | is_copy, evidence >= 2
        )

        if len(continued := np.flatnonzero(is_continued & sent.is_unclaimed)):
            best = continued[np.lexsort((lengths[continued], has_same_name[continued]))[-1]]
            log_id, version["id_salt"] = int(versions["log_id"][best]), versions["id_salt"][best]
        else:
            log_id = int(version["outcome_digest"])
            while log_id in sent.claimed_log_ids:  # equal files that are sent together all count
                log_id = hash_text(str(log_id))
            version["id_salt"] = log_id
        version["log_id"], is_in_log = log_id, sent.claim_log(log_id)

        for i in np.flatnonzero(is_in_log & is_contained):
            indexes: slice | NDArray[np.int64] = slice(starts[i], stops[i])
            if sent.sent_counts[i] < lengths[i]:
                indexes = starts[i] + compute_time_order(self.times[indexes])[: sent.sent_counts[i]]
            self.is_sent[indexes] = True
            self.is_current[indexes] |= has_same_outcomes[i]
        earlier: Structs = versions[is_in_log]  # in the order of writing
        self.is_overlapping = bool(len(earlier)) and not is_contained[is_in_log][-1]
        self.obsolete_names = set(map(_format_checkpoint_name, earlier[:-_MAX_EARLIER_VERSIONS]))
        self._earlier_versions = earlier
        is_excluded: Bools = is_contained & ~(is_continued & sent.is_unclaimed)
        return is_excluded

    def _match_anchors(self, versions: Structs, runs: Hashes, has_repeats: bool) -> None:
        """Take the `id_salt` of the `versions` that have an anchor among the `runs` of new rows.

        Args:
            has_repeats: Whether the id of a new row depends on how many equal rows precede it.
        """
        runs.sort()
        anchors = versions["anchors"]
        is_found = runs[np.searchsorted(runs, anchors).clip(max=len(runs) - 1)] == anchors
        is_overlapped = is_found.any(axis=1)
        if self._has_only_ids or not self._has_key:
            is_overlapped &= versions["name"] == self._version["name"]
        if not is_overlapped.any():
            return
        overlapped, is_found = versions[is_overlapped], is_found[is_overlapped]
        if not len(self._earlier_versions):
            self._version["id_salt"] = overlapped["id_salt"][-1]
        has_same_salt = overlapped["id_salt"] == self._version["id_salt"]
        self.is_overlapping |= bool(has_same_salt.any())
        # An edit of a few rows keeps the first anchor, and all but one of the others.
        is_edit = is_found[:, 0] & (is_found.sum(axis=1) >= ANCHOR_COUNT - 1)
        if has_repeats and not is_edit.any() and not len(self._earlier_versions):
            raise Invalid(
                f"{self.name}: it shares some rows with an earlier file of this name, and has no "
                "`ts` or `id` to show which; rename it if all its rows are new, or else put the "
                "new rows in a file of their own"
            )
        # Files that start with the same rows, such as equal parts, count separately.
        related = np.concatenate([self._earlier_versions, overlapped[has_same_salt]])
        is_foreign = ~np.isin(overlapped["anchors"][:, 0], related["anchors"][:, 0])
        if is_foreign.any() and not self._has_only_ids:
            raise Invalid(
                f"{self.name}: it has rows of several files that were sent before, which would "
                "count twice; put the new rows in a file of their own"
            )


def _format_checkpoint_name(version: np.void) -> str:
    return f"send:{version.tobytes().hex()}"


def _count_occurrences(row_hashes: Hashes, is_sent: Bools) -> Hashes:
    """Number each set of equal rows from 0, starting with those that were sent."""
    order = np.lexsort((~is_sent, row_hashes))
    sorted_hashes = row_hashes[order]
    occurrences = np.empty(len(order), np.uint64)
    occurrences[order] = np.arange(len(order)) - np.searchsorted(sorted_hashes, sorted_hashes)
    return occurrences
