"""A bounded queue of rows, and the background thread that sends them."""

import logging
import threading
from collections import deque
from collections.abc import Callable

from calibrant.client.batches import MAX_REQUEST_BYTES, MAX_REQUEST_ROWS, RequestBody, merge_bodies
from calibrant.errors import Busy, Invalid, Refusal, Unavailable
from calibrant.report import Receipt

logger = logging.getLogger("calibrant.client")

_MAX_RETAINED_ERRORS = 10


class Undelivered(Refusal):
    """Queued rows did not reach the monitor.

    Attributes:
        rows: The number of undelivered rows.
        errors: The first few causes.
    """

    def __init__(self, rows: int, errors: list[Exception]) -> None:
        super().__init__(
            f"{rows:,} {'row was' if rows == 1 else 'rows were'} not taken: {errors[0]}"
        )
        self.rows = rows
        self.errors = errors


class SendBuffer:
    """A thread-safe queue in which every row is either delivered or counted in an `Undelivered`.

    The sender thread starts on demand, and exits when the queue is empty.

    Args:
        post_body: Sends one request body, with retries, and returns its receipt.
        get_retry_cause: Returns the error after which `post_body` is retrying, if it is.
        max_bytes: The memory of queued bodies at which `enqueue_bodies` blocks.
        linger: The seconds that the sender waits for more rows before it sends.
    """

    def __init__(
        self,
        post_body: Callable[[RequestBody], Receipt],
        get_retry_cause: Callable[[], Refusal | None],
        max_bytes: int,
        linger: float,
    ) -> None:
        self.counts = dict.fromkeys(("accepted", "duplicates", "conflicts", "late", "unmatched"), 0)
        self._post_body = post_body
        self._get_retry_cause = get_retry_cause
        self._max_bytes = max_bytes
        self._linger = linger
        #: Notified only on progress, so that each wait on it has the whole timeout.
        self._condition = threading.Condition()
        self._flush_requested = threading.Event()
        self._queue: deque[RequestBody] = deque()
        # These two cover both queued and in-flight bodies.
        self._pending_byte_count = 0
        self._pending_row_count = 0
        self._undelivered_row_count = 0
        self._errors: list[Exception] = []
        self._ignored_columns: set[str] = set()
        self._is_closed = False
        self._sender_thread: threading.Thread | None = None

    def enqueue_bodies(self, bodies: list[RequestBody], timeout: float) -> None:
        """Queue all `bodies`, or raise `Busy` if the buffer is full and stalled for `timeout`."""
        with self._condition:
            while self._pending_byte_count >= self._max_bytes and not self._is_closed:
                self._flush_requested.set()
                if not self._condition.wait(timeout):
                    raise Busy(
                        f"the client's buffer is full (max_buffer={self._max_bytes}, "
                        f"timeout={timeout}), so these rows were not queued{self._describe_stall()}"
                    )
            if self._is_closed:
                raise Refusal("the client is closed")
            for body in bodies:
                self._queue.append(body)
                self._pending_byte_count += body.memory_bytes
                self._pending_row_count += body.row_count
            if self._sender_thread is None:
                self._sender_thread = threading.Thread(
                    target=self._run_sender, name="calibrant", daemon=True
                )
                self._sender_thread.start()

    def wait_until_empty(self, timeout: float) -> None:
        """Raise `Unavailable` if rows are pending and none completes for `timeout` seconds."""
        with self._condition:
            while self._pending_row_count:
                self._flush_requested.set()
                if not self._condition.wait(timeout):
                    raise Unavailable(
                        f"{self._pending_row_count:,} rows are still waiting for the server "
                        f"(timeout={timeout}){self._describe_stall()}"
                    )

    def raise_if_undelivered(self) -> None:
        """Raise `Undelivered` for the rows that have failed since the previous call."""
        with self._condition:
            row_count, errors = self._undelivered_row_count, self._errors
            self._undelivered_row_count, self._errors = 0, []
        if row_count:
            raise Undelivered(row_count, errors)

    def close(self, timeout: float) -> None:
        """Wait as `wait_until_empty` does, and count rows that are still pending as undelivered."""
        with self._condition:
            if self._is_closed:
                return
            self._is_closed = True
            try:
                self.wait_until_empty(timeout)
            except Unavailable:
                error = Unavailable(
                    f"the server did not acknowledge them (timeout={timeout})"
                    + self._describe_stall()
                )
                self._record_undelivered(self._pending_row_count, error)
                self._pending_row_count = 0
                self._queue.clear()
        self.raise_if_undelivered()

    def _describe_stall(self) -> str:
        return f": {cause}" if (cause := self._get_retry_cause()) else ""

    def _run_sender(self) -> None:
        has_backlog = False
        while True:
            if not has_backlog:
                self._flush_requested.wait(self._linger)
            with self._condition:
                self._flush_requested.clear()
                if not self._queue:
                    self._sender_thread = None
                    return
                bodies, unsent_row_count, byte_count = self._dequeue_bodies()
                has_backlog = bool(self._queue)
            try:
                for body in merge_bodies(bodies):
                    self._send_body(body)
                    unsent_row_count -= body.row_count
            except Exception as error:
                self._complete_rows(unsent_row_count, unsent_row_count, error)
            with self._condition:
                self._pending_byte_count -= byte_count
                self._condition.notify_all()

    def _dequeue_bodies(self) -> tuple[list[RequestBody], int, int]:
        """Return the oldest bodies that fit one request, with their row count and memory."""
        bodies: list[RequestBody] = []
        row_count = byte_count = 0
        while self._queue:
            next_row_count = row_count + self._queue[0].row_count
            next_byte_count = byte_count + self._queue[0].memory_bytes
            if bodies and (
                next_row_count > MAX_REQUEST_ROWS or next_byte_count > MAX_REQUEST_BYTES
            ):
                break
            bodies.append(self._queue.popleft())
            row_count, byte_count = next_row_count, next_byte_count
        return bodies, row_count, byte_count

    def _send_body(self, body: RequestBody) -> None:
        try:
            receipt = self._post_body(body)
        except Refusal as refusal:
            self._complete_rows(body.row_count, body.row_count, refusal)
            return
        for name in self.counts:
            self.counts[name] += receipt[name]  # type: ignore[literal-required]
        if newly_ignored := set(receipt["ignored_columns"]) - self._ignored_columns:
            self._ignored_columns |= newly_ignored
            logger.warning("the monitor ignores the columns %s", sorted(newly_ignored))
        errors = [
            Invalid(error["detail"], column=error["column"]) for error in receipt.get("errors", [])
        ] or [Invalid("the server skipped them as invalid")]
        self._complete_rows(body.row_count, receipt.get("skipped", 0), *errors)

    def _complete_rows(self, row_count: int, undelivered_count: int, *errors: Exception) -> None:
        """Mark `row_count` rows as no longer pending; `undelivered_count` of them failed."""
        with self._condition:
            if not self._pending_row_count:  # `close` has already counted them as undelivered.
                return
            self._pending_row_count -= row_count
            if undelivered_count:
                self._record_undelivered(undelivered_count, *errors)
            self._condition.notify_all()

    def _record_undelivered(self, row_count: int, *errors: Exception) -> None:
        logger.error("%s", Undelivered(row_count, list(errors)))
        self._undelivered_row_count += row_count
        self._errors = [*self._errors, *errors][:_MAX_RETAINED_ERRORS]
