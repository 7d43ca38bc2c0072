"""Sends a notice as one HTTP request that follows the Standard Webhooks specification."""

import asyncio
import random
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import msgspec
from standardwebhooks import Webhook

# Slow to import, and unused by a server with no receivers.
lazy import httpx

from calibrant.notify.formats import FORMATS
from calibrant.notify.receiver import Receiver, decode_signing_keys
from calibrant.report import Notice
from calibrant.retry_after import parse_retry_after
from calibrant.tls_errors import describe_tls_error

MAX_BACKOFF_SECONDS = 300.0
MAX_RETRY_AFTER_SECONDS = 86_400.0


class DeliveryAttempt(NamedTuple):
    """The outcome of one delivery attempt.

    Attributes:
        result: `failed` is retried. Until the next start, `rejected` stops attempts at this
            message, and `gone` at all of the receiver's.
        reason: A description that contains no secret, and so is safe to log.
        retry_after: The delay in seconds that the receiver requested.
    """

    result: Literal["delivered", "failed", "rejected", "gone"]
    reason: str
    retry_after: float = 0.0


def compute_backoff(failure_count: int, max_seconds: float = MAX_BACKOFF_SECONDS) -> float:
    """Return the retry delay in seconds: 2**failure_count, capped, with equal jitter."""
    return min(2.0 ** min(failure_count, 16), max_seconds) * random.uniform(0.5, 1)


class Sender:
    """The HTTP client of one receiver. It has its own connection pool and follows no redirect."""

    def __init__(self, receiver: Receiver) -> None:
        self.receiver = receiver
        self._format = FORMATS[receiver.format]
        keys = decode_signing_keys(receiver.secret) if receiver.secret else []
        self._signers = [Webhook(key) for key in keys]
        self._routing_key = receiver.routing_key.get_secret_value() if receiver.routing_key else ""
        self._client = httpx.AsyncClient(timeout=None, headers={"user-agent": "calibrant"})

    async def close(self) -> None:
        await self._client.aclose()

    async def send_notice(self, message_id: str, notice: Notice) -> DeliveryAttempt:
        body = msgspec.json.encode(self._format.render_payload(notice, self._routing_key))
        request = self._client.stream(
            "POST",
            self.receiver.url.get_secret_value(),
            content=body,
            headers=self._build_headers(message_id, body),
        )
        try:
            # One timeout covers the whole exchange. The response body is never read.
            async with asyncio.timeout(self.receiver.timeout), request as response:
                return self._classify_response(
                    response.status_code, response.headers.get("retry-after", "")
                )
        except TimeoutError:
            return DeliveryAttempt("failed", f"no reply in {self.receiver.timeout:g} s")
        except httpx.HTTPError as error:
            # The error's message may quote the URL, which is a secret.
            return DeliveryAttempt("failed", describe_tls_error(error) or type(error).__name__)

    def _build_headers(self, message_id: str, body: bytes) -> dict[str, str]:
        now = datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
        }
        if self._signers:
            signatures = (signer.sign(message_id, now, body.decode()) for signer in self._signers)
            headers["webhook-signature"] = " ".join(signatures)
        return headers

    def _classify_response(self, status: int, retry_after: str) -> DeliveryAttempt:
        reason = f"HTTP {status}"
        if 200 <= status < 300:
            return DeliveryAttempt("delivered", reason)
        if status == 410:
            return DeliveryAttempt("gone", reason)
        if status in self._format.rejection_statuses:
            return DeliveryAttempt("rejected", reason)
        return DeliveryAttempt(
            "failed", reason, min(parse_retry_after(retry_after), MAX_RETRY_AFTER_SECONDS)
        )
