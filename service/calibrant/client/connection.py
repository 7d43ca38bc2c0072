"""HTTP requests to one monitor, with retries."""

import os
import random
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

import httpx

from calibrant.errors import Refusal, Unavailable
from calibrant.retry_after import parse_retry_after
from calibrant.settings import validate_monitor_name
from calibrant.tls_errors import describe_tls_error

_TOKEN_VARIABLES = ("CALIBRANT_TOKEN", "CALIBRANT_ADMIN_TOKEN", "CALIBRANT_INGEST_TOKEN")
_RETRYABLE_STATUSES = {408, 429, 500, 502, 503, 504, 507}
#: A 500 may come from a proxy or a dying process, but one that the request causes never ends.
_MAX_INTERNAL_ERRORS = 5
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.05, 10.0
_MAX_RETRY_AFTER_SECONDS = 60
_REFUSAL_TYPES_BY_STATUS = {subclass.status: subclass for subclass in Refusal.__subclasses__()}


class Connection:
    """Without a `token`, it uses the first of `_TOKEN_VARIABLES` that is set."""

    def __init__(self, url: str, monitor_name: str, token: str | None, timeout: float) -> None:
        validate_monitor_name(monitor_name)
        token = (token or next(filter(None, map(os.environ.get, _TOKEN_VARIABLES)), "")).strip()
        if not (token.isascii() and token.isprintable()):  # httpx's own error would echo it
            raise Refusal("token must be one line of ASCII characters")
        try:
            parsed_url = httpx.URL(url)
        except httpx.InvalidURL:
            parsed_url = httpx.URL()
        if parsed_url.scheme not in ("http", "https") or not parsed_url.host:
            # `url` is not echoed, because it may contain a password.
            raise Refusal("url must be an HTTP or HTTPS URL, such as http://127.0.0.1:8000")
        self._netloc = parsed_url.netloc.decode()
        self._monitor_url = f"{url.rstrip('/')}/v1/monitors/{monitor_name}"
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._http = httpx.Client(headers=headers, timeout=timeout)
        self._closed = threading.Event()
        #: Why the latest attempt failed, or None if the server processed it.
        self.retry_cause: Refusal | None = None

    def send_request(
        self,
        method: str,
        path: str,
        *,
        retry_timeout: float,
        content_type: str = "application/json",
        idempotency_key: str | None = None,
        **httpx_arguments: Any,
    ) -> Any:
        """Return the decoded JSON response, or raise the `Refusal` that matches its status.

        Transport errors and `_RETRYABLE_STATUSES` are retried under one idempotency key, with
        jittered exponential backoff, for `retry_timeout` seconds or until `close` is called. The
        default `idempotency_key` is random.
        """
        url, headers = self._monitor_url + path, {}
        if method != "GET":
            key = idempotency_key or uuid.uuid4().hex
            headers = {"Content-Type": content_type, "Idempotency-Key": key}
        deadline, backoff = time.monotonic() + retry_timeout, _INITIAL_BACKOFF_SECONDS
        internal_error_count = 0
        while True:
            delay = backoff * random.uniform(0.5, 1)
            try:
                response = self._http.request(method, url, headers=headers, **httpx_arguments)
            except httpx.TransportError as error:
                cause = describe_tls_error(error) or str(error) or type(error).__name__
                refusal: Refusal = Unavailable(f"cannot reach {self._netloc}: {cause}")
            else:
                self.retry_cause = None
                if response.is_success:
                    return self._decode_json(response)
                refusal = _build_refusal(response)
                internal_error_count += response.status_code == 500
                if (
                    response.status_code not in _RETRYABLE_STATUSES
                    or internal_error_count == _MAX_INTERNAL_ERRORS
                ):
                    raise refusal
                retry_after = parse_retry_after(response.headers.get("Retry-After", ""))
                delay = max(delay, min(retry_after, _MAX_RETRY_AFTER_SECONDS))
            self.retry_cause = refusal
            if time.monotonic() + delay > deadline or self._closed.wait(delay):
                raise refusal
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    def _decode_json(self, response: httpx.Response) -> Any:
        try:
            return None if response.status_code == 204 else response.json()
        except ValueError:
            raise Refusal(
                f"the response from {self._netloc} is not JSON; url must point to calibrant"
            ) from None

    def close(self) -> None:
        self._closed.set()
        self._http.close()


def _build_refusal(response: httpx.Response) -> Refusal:
    """Convert an error response, whose body may or may not be a JSON problem object."""
    status = response.status_code
    problem: dict[str, Any] = {"detail": f"the server returned {status} {response.reason_phrase}"}
    with suppress(ValueError, TypeError):
        problem.update(response.json())
    refusal_type = _REFUSAL_TYPES_BY_STATUS.get(status, Refusal)
    refusal = refusal_type(
        str(problem["detail"]), row=problem.get("row"), column=problem.get("column")
    )
    refusal.status = status
    return refusal
