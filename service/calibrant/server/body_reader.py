"""Reads request bodies under a size limit per request and a memory budget for all requests."""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from calibrant.errors import Busy, TooLarge
from calibrant.server.body_budget import BodyBudget, Reservation

#: Bodies up to this size are exempt from the budget, so large uploads cannot starve single rows.
MAX_EXEMPT_BYTES = 64 * 2**10
#: How long a body waits, unread, for the budget. It is below the connection's read timeout.
BUDGET_TIMEOUT_SECONDS = 15.0
#: The first reservation for a body with no `Content-Length`.
_CHUNKED_RESERVATION_BYTES = 2**20


class BodyReader:
    """Reserves memory once `MAX_EXEMPT_BYTES` have arrived, so headers alone reserve none."""

    def __init__(self, budget: BodyBudget) -> None:
        self._budget = budget

    async def read_body(
        self, receive: Receive, monitor_name: str, content_length: int, max_size: int
    ) -> bytes:
        """Return the whole body. The caller must pass it to `release_body` after responding.

        `content_length` is 0 if the request declares none.
        """
        _enforce_size_limit(content_length, max_size)
        body, has_more = await _receive_chunk(receive)
        while has_more and len(body) <= min(MAX_EXEMPT_BYTES, max_size):
            chunk, has_more = await _receive_chunk(receive)
            body += chunk
        _enforce_size_limit(len(body), max_size)
        if len(body) <= MAX_EXEMPT_BYTES:
            return body

        reservation = Reservation(monitor_name, asyncio.timeout(None))
        chunks, size, kept_bytes = [body], len(body), 0
        try:
            async with reservation.read_timeout:
                expected_size = content_length or max(size, _CHUNKED_RESERVATION_BYTES)
                await self._reserve_bytes(reservation, expected_size, BUDGET_TIMEOUT_SECONDS)
                while has_more:
                    chunk, has_more = await _receive_chunk(receive)
                    chunks.append(chunk)
                    size += len(chunk)
                    _enforce_size_limit(size, max_size)
                    reservation.record_progress(len(chunk))
                    if size > reservation.size:
                        # Bodies that waited while holding memory could deadlock.
                        await self._reserve_bytes(reservation, size, max_wait=0)
            body, kept_bytes = b"".join(chunks), size
        except TimeoutError:
            raise Busy("the body stalled while others waited for its memory; retry later") from None
        finally:
            self._budget.finish_reservation(reservation, kept_bytes)
        return body

    def release_body(self, monitor_name: str, body: bytes) -> None:
        if len(body) > MAX_EXEMPT_BYTES:
            self._budget.release_bytes(monitor_name, len(body))

    async def _reserve_bytes(self, reservation: Reservation, size: int, max_wait: float) -> None:
        if not await self._budget.reserve_bytes(reservation, size, max_wait):
            raise Busy(
                "the bodies of requests in progress exceed this monitor's share of "
                f"{_format_size(self._budget.max_bytes)}; retry later"
            )


def _enforce_size_limit(size: int, max_size: int) -> None:
    if size > max_size:
        raise TooLarge(
            f"the body exceeds the limit of {_format_size(max_size)}; "
            "split it into several requests"
        )


async def _receive_chunk(receive: Receive) -> tuple[bytes, bool]:
    """Return the next chunk of the body, and whether more follow."""
    message = await receive()
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    return message.get("body", b""), message.get("more_body", False)


def _format_size(size: int) -> str:
    return f"{size // 2**20} MiB" if size >= 2**20 else f"{size // 2**10} KiB"
