"""Prevents starvation of a replica that competes with others to append to one monitor.

After a write conflict a replica must catch up, during which a busy writer would append again and
cause the next conflict. So it broadcasts a request for priority, and the others delay their appends
until it has succeeded or a timeout expires. Correctness depends only on the journal's fencing.
"""

import asyncio
import time
from contextlib import suppress

from nats.aio.msg import Msg

from calibrant.store.streams import StreamClient

#: A message on this subject is `_REQUEST` or `_RELEASE`, followed by a monitor's name.
_SUBJECT = "calibrant.turns"
_REQUEST, _RELEASE = "+", "-"
_PRIORITY_TIMEOUT_SECONDS = 0.25


class ContentionBackoff:
    def __init__(self, client: StreamClient) -> None:
        self._client = client
        self._own_requests: set[str] = set()
        #: By monitor, a request's monotonic deadline, and the event that its release sets.
        self._peer_requests: dict[str, tuple[float, asyncio.Event]] = {}

    async def subscribe_to_requests(self) -> None:
        await self._client.subscribe_to_subject(_SUBJECT, self._handle_message)

    async def wait_for_contenders(self, name: str) -> None:
        """Wait while another replica has priority for the monitor, unless this one has it too."""
        if name in self._peer_requests and name not in self._own_requests:
            deadline, released = self._peer_requests[name]
            with suppress(TimeoutError):
                await asyncio.wait_for(released.wait(), deadline - time.monotonic())
            self._peer_requests.pop(name, None)

    async def report_conflict(self, name: str) -> None:
        self._own_requests.add(name)
        await self._client.broadcast_message(_SUBJECT, (_REQUEST + name).encode())

    async def report_success(self, name: str) -> None:
        if name in self._own_requests:
            self._own_requests.remove(name)
            await self._client.broadcast_message(_SUBJECT, (_RELEASE + name).encode())

    async def _handle_message(self, message: Msg) -> None:
        text = message.data.decode()
        operation, name = text[:1], text[1:]
        _, released = self._peer_requests.pop(name, None) or (0, asyncio.Event())
        if operation == _REQUEST:
            self._peer_requests[name] = time.monotonic() + _PRIORITY_TIMEOUT_SECONDS, released
        else:
            released.set()
