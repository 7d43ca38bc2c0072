"""A client for one monitor on a running service."""

import atexit
import math
from contextlib import suppress
from typing import Any, Self, cast

from calibrant.client.batches import JSON_CONTENT_TYPE, RequestBody, encode_bodies, encode_body
from calibrant.client.buffer import SendBuffer, Undelivered
from calibrant.client.connection import Connection
from calibrant.errors import NotFound, Unavailable
from calibrant.frames import encode_input
from calibrant.report import Answer, DeviceCalibration, FitReport, Receipt, Report

__all__ = ["DEFAULT_URL", "Client", "Undelivered"]

DEFAULT_URL = "http://127.0.0.1:8000"
_FIT_PATH = "/calibration/fit"


class Client:
    """Sends rows in batches from a background thread, and retries until it is closed.

    Rows are a data frame, a list of dicts, or keyword columns (arrays or scalars). No row is
    dropped silently: those that the server rejects are logged, and raise `Undelivered` from the
    next `flush` or `close`. A client is thread-safe.

    Args:
        monitor: The monitor's name.
        url: The service's base URL.
        token: The bearer token. The default is the first of CALIBRANT_TOKEN,
            CALIBRANT_ADMIN_TOKEN and CALIBRANT_INGEST_TOKEN that is set.
        timeout: The maximum seconds that a call blocks without progress.
        max_buffer: The bytes of queued rows at which `predictions` and `outcomes` block.
        linger: The seconds that queued rows wait to be batched with later ones.
    """

    def __init__(
        self,
        monitor: str,
        url: str = DEFAULT_URL,
        *,
        token: str | None = None,
        timeout: float = 30.0,
        max_buffer: int = 64 * 2**20,
        linger: float = 0.05,
    ) -> None:
        self._timeout = timeout
        self._connection = Connection(url, monitor, token, timeout)
        self._buffer = SendBuffer(
            self._post_queued_body, lambda: self._connection.retry_cause, max_buffer, linger
        )
        atexit.register(self._close_at_exit)

    def predictions(self, data: Any = None, /, **columns: Any) -> None:
        """Queue predictions, or none and raise `Busy` if a full buffer stalls for `timeout`."""
        bodies = encode_bodies("/predictions", encode_input(data, columns))
        self._buffer.enqueue_bodies(bodies, self._timeout)

    def outcomes(self, data: Any = None, /, **columns: Any) -> None:
        """Queue outcomes, each with the `id`, `event` or `ts` of its prediction."""
        bodies = encode_bodies("/outcomes", encode_input(data, columns))
        self._buffer.enqueue_bodies(bodies, self._timeout)

    def answer(self, data: Any = None, /, **columns: Any) -> list[Answer]:
        """Post predictions synchronously, and return the calibrated answer for each."""
        bodies = encode_bodies("/predictions", encode_input(data, columns))
        receipts = [self._post_body(body, answer=True) for body in bodies]
        if not all("answers" in receipt for receipt in receipts):
            raise Unavailable(
                "the rows were accepted, but the response with their answers was lost"
            )
        return [answer for receipt in receipts for answer in receipt["answers"]]

    def configure(self, **settings: Any) -> None:
        """Update the given settings, and create the monitor if it does not exist."""
        try:
            self._send_request("PATCH", "", json=settings)
        except NotFound:
            self._send_request("PUT", "", json=settings)

    def report(self) -> Report:
        return cast(Report, self._send_request("GET", ""))

    def calibration(self) -> DeviceCalibration:
        """Return the deployed calibration and thresholds, for use on a device."""
        return cast(DeviceCalibration, self._send_request("GET", "/calibration"))

    def deploy(self, **calibration: Any) -> None:
        self._send_request("PUT", "/calibration", json=calibration)

    def fit(
        self,
        data: Any = None,
        /,
        *,
        deploy: bool = False,
        method: str | None = None,
        **columns: Any,
    ) -> FitReport:
        """Fit a calibration on the given labelled rows, or else on the monitor's recent units."""
        params = {"deploy": deploy, **({"method": method} if method else {})}
        if data is None and not columns:
            body = RequestBody(_FIT_PATH, JSON_CONTENT_TYPE, content=b"", row_count=0)
        else:
            body = encode_body(_FIT_PATH, encode_input(data, columns))
        return cast(FitReport, self._post_body(body, **params))

    def end_events(self) -> None:
        """Close every open event."""
        self._send_request("POST", "/flush")

    @property
    def counts(self) -> dict[str, int]:
        """The sums of the counts in the receipts for queued rows."""
        return dict(self._buffer.counts)

    def flush(self) -> None:
        """Wait until every queued row is durable.

        Raises:
            Unavailable: No row completed for `timeout` seconds. The rest stay queued.
            Undelivered: The server rejected some rows.
        """
        self._buffer.wait_until_empty(self._timeout)
        self._buffer.raise_if_undelivered()

    def close(self) -> None:
        """Flush and disconnect. Raise `Undelivered` for rows that were rejected or timed out."""
        atexit.unregister(self._close_at_exit)
        try:
            self._buffer.close(self._timeout)
        finally:
            self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _close_at_exit(self) -> None:
        with suppress(Undelivered):  # It is already logged, and there is no caller to catch it.
            self.close()

    def _send_request(self, method: str, path: str, **arguments: Any) -> Any:
        """Send a request that is ordered after every row queued so far."""
        self._buffer.wait_until_empty(self._timeout)
        return self._connection.send_request(method, path, retry_timeout=self._timeout, **arguments)

    def _post_body(self, body: RequestBody, **params: object) -> Any:
        return self._send_request(
            "POST", body.path, content=body.content, content_type=body.content_type, params=params
        )

    def _post_queued_body(self, body: RequestBody) -> Receipt:
        receipt: Receipt = self._connection.send_request(
            "POST",
            body.path,
            retry_timeout=math.inf,
            content=body.content,
            content_type=body.content_type,
            # A body merges the rows of many calls, so one invalid row must not reject the rest.
            params={"skip_invalid": True},
        )
        return receipt
