"""The idempotency keys of requests, and the digests that detect a key's reuse."""

import hashlib
from typing import Any, NamedTuple

import msgspec

from calibrant.engine.monitor import Monitor
from calibrant.engine.records import KeyedReply

#: What a command returns, and a repeat of it too. It must be encodable as JSON.
type Reply = dict[str, Any]

_DIGEST_LENGTH = 32
_GZIP_MAGIC, _GZIP_HEADER_BYTES = b"\x1f\x8b", 10


class RequestKey(NamedTuple):
    """An `Idempotency-Key`, and the digest of its request."""

    value: str
    digest: str


def compute_digest(operation: str, decompressed_body: bytes) -> str:
    """Hash a request. `operation` is one line that holds its route and its options."""
    digest = hashlib.sha256(f"{operation}\n".encode())
    digest.update(decompressed_body)
    return digest.hexdigest()[:_DIGEST_LENGTH]


def compute_format_2_digest(kind: str, body: bytes) -> str:
    """Return the digest that formats 1 and 2 stored for a post of rows."""
    digest = hashlib.sha256(kind.encode())
    digest.update(memoryview(body)[_GZIP_HEADER_BYTES if body.startswith(_GZIP_MAGIC) else 0 :])
    return digest.hexdigest()[:_DIGEST_LENGTH]


def get_stored_reply(monitor: Monitor | None, key: RequestKey | None) -> Reply | None:
    """Return the reply of the command that used `key`, if any. It is empty if it was evicted."""
    if key and monitor and (text := monitor.idempotency.get_reply(*key)) is not None:
        return msgspec.json.decode(text or "{}", type=dict[str, Any])
    return None


def build_reply_record(key: RequestKey, reply: Reply, now: float) -> KeyedReply:
    text = msgspec.json.encode(reply).decode() if reply else ""
    return KeyedReply(time=now, idempotency_key=key.value, digest=key.digest, reply=text)
