"""The JetStream calls that the journal needs, with retries on transient errors."""

import asyncio
import logging
import ssl
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import unquote, urlsplit

import nats
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import JetStreamContext
from nats.js.api import Header, StreamConfig
from nats.js.errors import APIError

from calibrant.errors import Unavailable
from calibrant.store.journal import FORMAT, NewerFormatError, WriteConflictError

log = logging.getLogger(__name__)

MIN_SERVER_VERSION = (2, 11, 0)

_REQUEST_TIMEOUT_SECONDS = 2.0
_RETRY_TIMEOUT_SECONDS = 3.0
_STARTUP_TIMEOUT_SECONDS = 30.0
_MIN_RETRY_DELAY_SECONDS, _MAX_RETRY_DELAY_SECONDS = 0.002, 0.1

# JetStream's error codes.
_MESSAGE_NOT_FOUND = 10037
_STREAM_NOT_FOUND = 10059
_REPLICAS_NOT_SUPPORTED = 10074
_WRONG_LAST_SEQUENCE = 10071
#: A clustered stream has not finished an earlier write to the subject. That write may yet fail, or
#: be this client's own and already acknowledged, so this is no conflict.
_WRITE_IN_FLIGHT = 10164

_TRANSIENT_ERRORS = (nats.errors.Error, OSError)


class StoredMessage(NamedTuple):
    sequence: int
    subject: str
    data: bytes


class StreamClient:
    """A subject ``calibrant.<stream>.<rest>`` is stored in the stream ``calibrant-<stream>``."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._format_updates: list[StreamConfig] = []
        self._client = Client()
        self._subscriptions: dict[str, Callable[[Msg], Awaitable[None]]] = {}
        self._connect_lock = asyncio.Lock()
        # More than one, because an uninformative connection reset follows an authorization error.
        self._recent_errors: deque[str] = deque(maxlen=3)

    @classmethod
    async def connect(
        cls,
        urls: Sequence[str],
        *,
        credentials_file: Path | None,
        ca_file: Path | None,
        cert_file: Path | None,
        key_file: Path | None,
    ) -> Self:
        client = cls(_build_connect_options(urls, credentials_file, ca_file, cert_file, key_file))
        await client._connect_client(_STARTUP_TIMEOUT_SECONDS)
        return client

    async def ensure_stream(self, stream: str, **limits: Any) -> None:
        """Create `stream` if it is missing, and check and upgrade its format version.

        A new stream has 3 replicas, or 1 on a server that is not clustered.
        """
        config = StreamConfig(
            name=f"calibrant-{stream}",
            subjects=[f"calibrant.{stream}.>"],
            num_replicas=3,
            metadata={"format": str(FORMAT)},
            **limits,
        )

        async def get_or_create_stream(js: JetStreamContext) -> StreamConfig:
            try:
                return (await js.stream_info(str(config.name))).config
            except APIError as error:
                if error.err_code != _STREAM_NOT_FOUND:
                    raise
            try:
                return (await js.add_stream(config)).config
            except APIError as error:
                if error.err_code != _REPLICAS_NOT_SUPPORTED:
                    raise
            return (await js.add_stream(config.evolve(num_replicas=1))).config

        existing = await self._call_with_retries(get_or_create_stream, _STARTUP_TIMEOUT_SECONDS)
        metadata = existing.metadata or {}
        if (version := int(metadata.get("format", FORMAT))) > FORMAT:
            raise NewerFormatError(f"the stream {existing.name}", version)
        if version < FORMAT:
            marked = existing.evolve(metadata=metadata | {"format": str(FORMAT)})
            self._format_updates.append(marked)

    async def mark_format(self) -> None:
        """Set the format in the metadata of each stream that `ensure_stream` found to be older."""
        for config in self._format_updates:
            update = partial(JetStreamContext.update_stream, config=config)
            await self._call_with_retries(update, _STARTUP_TIMEOUT_SECONDS)

    async def publish_message(self, subject: str, data: bytes) -> int:
        """Store a message at least once, and return its sequence."""
        return (await self._call_with_retries(lambda js: js.publish(subject, data))).seq

    async def publish_if_last(self, sequence: int, subject: str, data: bytes) -> int:
        """Store a message once if `sequence` is the last on `subject`, and return its sequence.

        If an attempt times out, the retry may conflict with that attempt's own write. Comparing
        `data` with the message after `sequence` detects this, so `data` must be unique.

        Raises:
            WriteConflictError: If another message follows `sequence`. Nothing was stored.
            Unavailable: If it is unknown whether the message was stored.
        """
        headers = {Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: str(sequence)}
        may_be_stored = False

        async def try_publish(js: JetStreamContext) -> int:
            nonlocal may_be_stored
            was_unconfirmed, may_be_stored = may_be_stored, True
            try:
                return (await js.publish(subject, data, headers=headers)).seq
            except APIError as error:
                if error.err_code == _WRITE_IN_FLIGHT:
                    may_be_stored = was_unconfirmed
                if error.err_code != _WRONG_LAST_SEQUENCE:
                    raise
                if not was_unconfirmed:
                    raise WriteConflictError from None
                if (stored := await self.get_next_message(subject, sequence)) is None:
                    raise
                if stored.data != data:  # this write either lost, or won and was since trimmed
                    raise Unavailable("NATS did not confirm whether it stored the write") from None
                return stored.sequence

        return await self._call_with_retries(try_publish)

    async def get_next_message(self, subject: str, after: int) -> StoredMessage | None:
        return await self._fetch_message(subject, subject=subject, seq=after + 1, next=True)

    async def get_last_message(self, subject: str) -> StoredMessage | None:
        return await self._fetch_message(subject, subject=subject)

    async def get_message(self, subject: str, sequence: int) -> StoredMessage | None:
        return await self._fetch_message(subject, seq=sequence)

    async def read_messages(self, subject: str, after: int = 0) -> AsyncIterator[StoredMessage]:
        while message := await self.get_next_message(subject, after):
            yield message
            after = message.sequence

    async def list_subjects(self, pattern: str) -> list[str]:
        info = await self._call_with_retries(
            lambda js: js.stream_info(_get_stream_name(pattern), pattern)
        )
        return list(info.state.subjects or ())

    async def purge_before(self, pattern: str, sequence: int) -> None:
        if sequence > 1:  # the server treats both 0 and 1 as "purge everything"
            await self._call_with_retries(
                lambda js: js.purge_stream(_get_stream_name(pattern), sequence, pattern)
            )

    async def subscribe_to_subject(
        self, subject: str, callback: Callable[[Msg], Awaitable[None]]
    ) -> None:
        """Pass other clients' broadcasts on `subject` to `callback`."""
        self._subscriptions[subject] = callback
        await self._client.subscribe(subject, cb=callback)

    async def broadcast_message(self, subject: str, data: bytes) -> None:
        """Send a core NATS message, which is not stored and may be lost."""
        with suppress(*_TRANSIENT_ERRORS):
            await self._client.publish(subject, data)

    async def close(self) -> None:
        with suppress(*_TRANSIENT_ERRORS):
            await self._client.close()

    async def _fetch_message(self, stream_subject: str, **request: Any) -> StoredMessage | None:
        """Read from the stream's leader: a direct get could read from a lagging follower."""

        async def try_fetch(js: JetStreamContext) -> StoredMessage | None:
            try:
                message = await js.get_msg(_get_stream_name(stream_subject), **request)
            except APIError as error:
                if error.err_code != _MESSAGE_NOT_FOUND:
                    raise
                return None
            return StoredMessage(message.seq or 0, message.subject or "", message.data or b"")

        return await self._call_with_retries(try_fetch)

    async def _call_with_retries[T](
        self,
        call: Callable[[JetStreamContext], Awaitable[T]],
        timeout_seconds: float = _RETRY_TIMEOUT_SECONDS,
    ) -> T:
        clock = asyncio.get_running_loop().time
        deadline, delay = clock() + timeout_seconds, _MIN_RETRY_DELAY_SECONDS
        while True:
            try:
                with _propagate_cancellation():
                    if self._client.is_closed:  # after some errors, nats-py stops reconnecting
                        await self._connect_client(_REQUEST_TIMEOUT_SECONDS)
                    return await call(self._client.jetstream(timeout=_REQUEST_TIMEOUT_SECONDS))
            except _TRANSIENT_ERRORS as error:
                if clock() >= deadline:
                    cause = getattr(error, "description", None) or error
                    raise Unavailable(f"NATS has no quorum, or cannot store ({cause})") from None
            await asyncio.sleep(delay)
            delay = min(2 * delay, _MAX_RETRY_DELAY_SECONDS)

    async def _connect_client(self, timeout_seconds: float) -> None:
        async with self._connect_lock:
            if self._client.is_connected:
                return
            client = Client()
            try:
                async with asyncio.timeout(timeout_seconds):
                    await client.connect(
                        **self._options,
                        name="calibrant",
                        error_cb=self._log_error,
                        no_echo=True,
                        max_reconnect_attempts=-1,
                        reconnect_time_wait=1,
                        ping_interval=2,
                    )
                _check_server_version(client)
                for subject, callback in self._subscriptions.items():
                    await client.subscribe(subject, cb=callback)
            except (*_TRANSIENT_ERRORS, Unavailable) as error:
                with suppress(*_TRANSIENT_ERRORS):
                    await client.close()
                cause = str(error) or "; ".join(dict.fromkeys(self._recent_errors))
                raise Unavailable(f"cannot use NATS: {cause or 'no server answered'}") from None
            self._client = client

    async def _log_error(self, error: Exception) -> None:
        description = str(error) or type(error).__name__
        if isinstance(error, ssl.SSLCertVerificationError):
            description = (
                f"the server's certificate was refused ({error.verify_message}): check --nats-ca, "
                'and see "A private CA" in docs/deployment.md'
            )
        if not self._recent_errors or description != self._recent_errors[-1]:
            log.warning("NATS: %s", description)
            self._recent_errors.append(description)


@contextmanager
def _propagate_cancellation() -> Iterator[None]:
    """Re-raise a cancellation that nats-py swallows during a flush or together with a reply."""
    task = asyncio.current_task()
    assert task
    cancel_count = task.cancelling()
    try:
        yield
    finally:
        if task.cancelling() > cancel_count:
            raise asyncio.CancelledError


def _get_stream_name(subject: str) -> str:
    return "-".join(subject.split(".")[:2])


def _build_connect_options(
    urls: Sequence[str],
    credentials_file: Path | None,
    ca_file: Path | None,
    cert_file: Path | None,
    key_file: Path | None,
) -> dict[str, Any]:
    try:
        options = {"servers": list(urls), **_parse_credentials(urls[0])}
        if credentials_file:
            options["user_credentials"] = str(credentials_file.resolve(strict=True))
        if ca_file or cert_file:
            options["tls"] = ssl.create_default_context(cafile=ca_file)
            if cert_file:
                options["tls"].load_cert_chain(cert_file, key_file)
    except OSError as error:
        raise Unavailable(f"a NATS credentials or TLS file is unusable: {error}") from None
    except ValueError:
        raise Unavailable("a NATS URL must have the form nats://host:port") from None
    return options


def _parse_credentials(url: str) -> dict[str, Any]:
    """Return the credentials in `url` as options, so that they also apply to discovered nodes."""
    parts = urlsplit(url)
    if parts.username is None:
        return {}
    if parts.password is None:
        return {"token": unquote(parts.username)}
    return {"user": unquote(parts.username), "password": unquote(parts.password)}


def _check_server_version(client: Client) -> None:
    server = client.connected_server_version
    if (version := (server.major, server.minor, server.patch)) < MIN_SERVER_VERSION:
        actual, minimum = (".".join(map(str, parts)) for parts in (version, MIN_SERVER_VERSION))
        raise Unavailable(f"the server has version {actual}, expected {minimum} or later")
