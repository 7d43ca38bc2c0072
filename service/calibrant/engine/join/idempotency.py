"""Caches replies by idempotency key, so that a retried request is not applied twice."""

import hashlib
from collections.abc import Callable
from typing import Any, cast

import msgspec
import numpy as np

from calibrant.engine.state import Persistent
from calibrant.errors import Invalid
from calibrant.kernels.arrays import Structs, grow_array
from calibrant.kernels.hash_index import NODE, find_slot, grow_index, insert_slot, remove_slot
from calibrant.report import Receipt

MAX_KEYS = 200_000
#: These limit the details: the fields of receipts other than their counts, such as `answers`.
MAX_DETAILS = 20_000
MAX_DETAIL_BYTES = 4 << 20
#: Limits the replies of commands, such as fit reports. They are apart from the details, which
#: one request for answers can evict.
MAX_REPLIES = 100

_COUNT_FIELDS = ("accepted", "duplicates", "conflicts", "late", "unmatched")
_RECEIPT = np.dtype(
    [("digest", "i8"), ("skipped", "i4"), *((name, "i4") for name in _COUNT_FIELDS)]
)


def _hash_text(text: str) -> int:
    """Return a nonzero 64-bit hash."""
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True) | 1


class IdempotencyCache(Persistent):
    """A ring buffer of the receipts of the last `MAX_KEYS` requests that had an idempotency key.

    A command has an empty receipt, and may have a reply.
    """

    schema_version = 3
    persistent_fields = (
        "_insert_count",
        "_index",
        "_receipts",
        "_details",
        "_detail_bytes",
        "_replies",
    )

    def __init__(self) -> None:
        self._insert_count = 0
        self._index: Structs = np.zeros(1, NODE)
        self._receipts: Structs = np.zeros(1, _RECEIPT)
        self._details: dict[str, str] = {}  # JSON by slot, oldest first
        self._detail_bytes = 0
        self._replies: dict[str, str] = {}  # likewise

    def get_receipt(
        self, key: str, digest: str, compute_old_digest: Callable[[], str] = str
    ) -> Receipt | None:
        """Return the receipt for `key`, if any. Raise `Invalid` if its `digest` was different.

        `compute_old_digest` returns the digest that formats 1 and 2 stored for the same request.
        """
        if not (slot := self._find_key(key, digest, compute_old_digest)):
            return None
        _, skipped_count, *values = self._receipts[slot].item()
        details = msgspec.json.decode(self._details.get(str(slot), "{}"))
        counts = dict(zip(_COUNT_FIELDS, values, strict=True))
        if skipped_count:
            counts["skipped"] = skipped_count
        return cast(Receipt, counts | {"ignored_columns": []} | details)

    def get_reply(self, key: str, digest: str) -> str | None:
        """Like `get_receipt`, for a command. The reply is "" if it was empty or was evicted."""
        slot = self._find_key(key, digest)
        return self._replies.get(str(slot), "") if slot else None

    def store_reply(self, key: str, digest: str, reply: str) -> None:
        slot = self._insert_key(key)
        self._receipts[slot] = (_hash_text(digest), 0, *(0 for _ in _COUNT_FIELDS))
        if reply:
            if len(self._replies) >= MAX_REPLIES:
                del self._replies[next(iter(self._replies))]
            self._replies[str(slot)] = reply

    def store_receipt(self, key: str, digest: str, receipt: Receipt) -> None:
        slot = self._insert_key(key)
        details: dict[str, Any] = dict(receipt)
        counts = map(details.pop, _COUNT_FIELDS)
        self._receipts[slot] = (_hash_text(digest), receipt.get("skipped", 0), *counts)
        if details != {"ignored_columns": []}:
            while len(self._details) >= MAX_DETAILS or self._detail_bytes > MAX_DETAIL_BYTES:
                self._evict_details(next(iter(self._details)))
            self._details[str(slot)] = text = msgspec.json.encode(details).decode()
            self._detail_bytes += len(text)

    def _find_key(self, key: str, digest: str, compute_old_digest: Callable[[], str] = str) -> int:
        """Return the slot of `key`, or 0."""
        slot = find_slot(self._index, _hash_text(key), 0)
        if slot:
            stored = self._receipts["digest"][slot]
            if stored != _hash_text(digest) and stored != _hash_text(compute_old_digest()):
                raise Invalid("this Idempotency-Key was already used with another request")
        return slot

    def _insert_key(self, key: str) -> int:
        """Return a slot for `key`. In a full ring, that evicts the oldest key."""
        slot = 1 + self._insert_count % MAX_KEYS
        self._insert_count += 1
        self._receipts = grow_array(self._receipts, slot + 1, MAX_KEYS + 1)
        self._index = grow_index(self._index, len(self._receipts))
        remove_slot(self._index, slot)
        insert_slot(self._index, _hash_text(key), slot)
        self._evict_details(str(slot))
        self._replies.pop(str(slot), None)
        return slot

    def _evict_details(self, slot: str) -> None:
        self._detail_bytes -= len(self._details.pop(slot, ""))
