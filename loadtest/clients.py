"""Clients that send simulated streams and retry each batch until it is acknowledged.

Each monitor has one client, so its rows have one order, and a run with faults must end in exactly
the same state as a run without.
"""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np

from loadtest.encoding import ARROW, JSON, encode_columns

BATCH_SIZE = 1_000
#: A stream alternates between calibrated and overconfident phases of this many batches, so that
#: alerts keep firing and resolving.
BATCHES_PER_PHASE = 25


def _get_true_factor(batch_index):
    """Return the temperature or scale at which the batch is calibrated."""
    return 2.5 if batch_index // BATCHES_PER_PHASE % 2 else 1.0


def _get_row_indexes(batch_index):
    return np.arange(batch_index * BATCH_SIZE, (batch_index + 1) * BATCH_SIZE)


def _draw_binary(batch_index):
    rng = np.random.default_rng(batch_index)
    logits = rng.normal(0, 2, BATCH_SIZE)
    outcomes = rng.random(BATCH_SIZE) < 1 / (1 + np.exp(-logits))
    return logits * _get_true_factor(batch_index), outcomes


def _build_plain_batch(batch_index):
    logits, outcomes = _draw_binary(batch_index)
    ts = 1.7e9 + _get_row_indexes(batch_index)
    return "predictions", JSON, {"ts": ts, "logit": logits, "outcome": outcomes}


def _build_late_batch(batch_index):
    """Alternate predictions that have ids with the outcomes of the previous pair's predictions."""
    pair_index, is_second = divmod(batch_index, 2)
    if is_second and pair_index:
        _, outcomes = _draw_binary(pair_index - 1)
        return "outcomes", ARROW, {"id": _get_row_indexes(pair_index - 1), "outcome": outcomes}
    ids, (logits, _) = _get_row_indexes(pair_index), _draw_binary(pair_index)
    return "predictions", ARROW, {"id": ids, "ts": 1.7e9 + ids, "logit": logits}


def _build_event_batch(batch_index):
    """Gaussian forecasts from five sources, in events of three steps that span requests."""
    indexes, rng = _get_row_indexes(batch_index), np.random.default_rng(batch_index)
    columns = {
        "ts": 1.7e9 + indexes,
        "source": indexes // 3 % 5,
        "event": indexes // 3,
        "end": indexes % 3 == 2,
        "mean": np.zeros(BATCH_SIZE),
        "std": np.full(BATCH_SIZE, 3**-0.5),
        "outcome": rng.normal(0, _get_true_factor(batch_index), BATCH_SIZE),
    }
    return "predictions", ARROW, columns


def _build_wide_batch(batch_index):
    """Forty classes, which is enough bytes to trigger snapshots and trims within seconds."""
    rng, factor = np.random.default_rng(batch_index), _get_true_factor(batch_index)
    logits = rng.normal(0, 2, (40, BATCH_SIZE))
    outcomes = (logits + rng.gumbel(size=logits.shape)).argmax(axis=0)
    columns = {"ts": 1.7e9 + _get_row_indexes(batch_index), "outcome": outcomes}
    columns |= {f"logit_{k}": column * factor for k, column in enumerate(logits)}
    return "predictions", ARROW, columns


#: By monitor name, a function from a batch index to (endpoint, content type, columns).
BATCH_BUILDERS = {
    "plain": _build_plain_batch,
    "late": _build_late_batch,
    "events": _build_event_batch,
    "wide": _build_wide_batch,
}


class ClientPool:
    """One client thread for each monitor in `BATCH_BUILDERS`.

    Args:
        urls: The servers. A client switches to the next after a failure and on every tenth batch.
            The list may be modified during the run, as a proxy drops an unhealthy replica.
        batch_counts: How many batches to send, by monitor name. If None, the clients send until
            the `with` block exits.
        timeout: The timeout of one request, in seconds.
    """

    def __init__(self, urls, batch_counts=None, timeout=60):
        self.urls = urls
        self.acknowledged_counts = dict.fromkeys(BATCH_BUILDERS, 0)
        self.retry_count = 0
        #: The longest time from a batch's first attempt to its acknowledgement, in seconds.
        self.max_latency = 0.0
        self._timeout = timeout
        self._last_errors = {}
        self._closing = threading.Event()
        self._aborted = threading.Event()
        self._executor = ThreadPoolExecutor(len(BATCH_BUILDERS))
        self._futures = [
            self._executor.submit(self._send_batches, name, batch_counts) for name in BATCH_BUILDERS
        ]

    def __enter__(self):
        return self

    def __exit__(self, exception_type, *_):
        self._closing.set()
        if exception_type:
            self._aborted.set()
        self._executor.shutdown()
        for future in self._futures:
            future.result()

    def wait_for_batches(self, batch_count, timeout=120):
        """Return once every client has had `batch_count` more batches acknowledged."""
        targets = {name: count + batch_count for name, count in self.acknowledged_counts.items()}
        deadline = time.monotonic() + timeout
        while any(self.acknowledged_counts[name] < target for name, target in targets.items()):
            for future in self._futures:
                if future.done():
                    future.result()
            assert time.monotonic() < deadline, f"writes did not resume: {self._last_errors}"
            time.sleep(0.01)

    def _send_batches(self, name, batch_counts):
        urls = (url for _ in itertools.count() for url in list(self.urls))
        url = next(urls)
        with httpx.Client(timeout=self._timeout, trust_env=False) as http:
            for batch_index in range(batch_counts[name]) if batch_counts else itertools.count():
                if self._closing.is_set() and not batch_counts:
                    return
                endpoint, content_type, columns = BATCH_BUILDERS[name](batch_index)
                path, body = (
                    f"/v1/monitors/{name}/{endpoint}",
                    encode_columns(columns, content_type),
                )
                headers = {"content-type": content_type, "idempotency-key": str(batch_index)}
                start_time = time.monotonic()
                if batch_index % 10 == 9:
                    url = next(urls)
                while error := _post_batch(http, url + path, body, headers):
                    self._last_errors[name] = error
                    if self._aborted.wait(0.05):
                        return
                    self.retry_count += 1
                    url = next(urls)
                self.max_latency = max(self.max_latency, time.monotonic() - start_time)
                self._last_errors.pop(name, None)
                self.acknowledged_counts[name] += 1


def _post_batch(http, url, body, headers):
    """Return the text of a retryable error, or None on success."""
    try:
        reply = http.post(url, content=body, headers=headers)
    except httpx.TransportError as error:
        return repr(error)
    assert reply.status_code in (200, 429, 503), reply.text
    return None if reply.status_code == 200 else reply.text
