"""Limits the rate of failed token attempts."""

import asyncio
import logging
import math
from time import monotonic

from calibrant.server.problems import HttpRefusal

log = logging.getLogger(__name__)

#: A token bucket: this many failures at once, and then one every `FAILURE_INTERVAL_SECONDS`.
MAX_FAILURE_BURST = 20
FAILURE_INTERVAL_SECONDS = 3.0
#: How long the response to a failure over the limit is delayed.
DELAY_SECONDS = 1.0
#: Further responses are not delayed, so that guesses cannot occupy every connection.
MAX_DELAYED_RESPONSES = 256
_LOG_INTERVAL_SECONDS = 60.0


class FailureThrottle:
    """One limit for all clients, since a valid token never reaches it.

    A limit for each address would need memory, and a guesser could evade it by changing address.
    """

    def __init__(self) -> None:
        self._bucket_full_at = -math.inf
        self._next_log_at = -math.inf
        self._delayed_count = 0

    async def record_failure(self, refusal: HttpRefusal, client_address: str) -> HttpRefusal:
        """Return `refusal` within the limit. Over it, return a 429 after `DELAY_SECONDS`."""
        now = monotonic()
        retry_at = self._bucket_full_at - (MAX_FAILURE_BURST - 1) * FAILURE_INTERVAL_SECONDS
        if now >= retry_at:
            self._bucket_full_at = max(self._bucket_full_at, now) + FAILURE_INTERVAL_SECONDS
            return refusal
        if now >= self._next_log_at:
            self._next_log_at = now + _LOG_INTERVAL_SECONDS
            log.warning("Too many attempts with invalid tokens, the last from %s", client_address)
        if self._delayed_count < MAX_DELAYED_RESPONSES:
            self._delayed_count += 1
            try:
                await asyncio.sleep(DELAY_SECONDS)
            finally:
                self._delayed_count -= 1
        return HttpRefusal(
            429,
            "the token is not valid, and too many attempts have failed; a valid one is accepted",
            {"retry-after": str(math.ceil(retry_at - now)), "connection": "close"},
        )
