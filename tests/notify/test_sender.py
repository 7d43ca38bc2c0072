import asyncio
import base64
import socket
import time
from email.utils import formatdate

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from calibrant.notify.receiver import Receiver as ReceiverConfig
from calibrant.notify.sender import (
    MAX_BACKOFF_SECONDS,
    MAX_RETRY_AFTER_SECONDS,
    Sender,
    compute_backoff,
)
from tests.support.notices import build_notice
from tests.support.receiver import HANG, Receiver

OLD_KEY, NEW_KEY, OTHER_KEY = (
    "whsec_" + base64.b64encode(bytes([n]) * 32).decode() for n in range(3)
)


def send_once(url, body=None, **options):
    async def send_and_close():
        sender = Sender(ReceiverConfig(name="pager", url=url, **options))
        try:
            return await sender.send_notice("msg_1", body or build_notice("firing"))
        finally:
            await sender.close()

    return asyncio.run(send_and_close())


def test_signatures_verify_with_each_configured_key_only():
    body = build_notice("firing", summary="Küche 7 is overconfident")
    with Receiver() as receiver:
        assert send_once(receiver.url, body, secret=f"{OLD_KEY} {NEW_KEY}").result == "delivered"
    (request,) = receiver.attempts
    assert request.headers["webhook-id"] == "msg_1"
    assert Webhook(OLD_KEY).verify(request.body, request.headers) == body
    assert Webhook(NEW_KEY).verify(request.body, request.headers) == body
    with pytest.raises(WebhookVerificationError):
        Webhook(OTHER_KEY).verify(request.body, request.headers)


@pytest.mark.parametrize("prefix", ["whsec_", ""])
def test_key_that_is_wrapped_over_lines_is_one_key(prefix):
    key = bytes(range(64))
    wrapped = prefix + base64.encodebytes(key).decode()
    assert wrapped.count("\n") == 2
    with Receiver() as receiver:
        send_once(receiver.url, secret=wrapped)
        send_once(receiver.url, secret=f"{wrapped}{NEW_KEY}\n")
    for request, signature_count in zip(receiver.attempts, (1, 2), strict=True):
        assert len(request.headers["webhook-signature"].split()) == signature_count
        assert Webhook(key).verify(request.body, request.headers)


@pytest.mark.parametrize("secret", ["whsec_AA", "whsec_" + "A" * 31, f"{OLD_KEY} whsec_AAAA"])
def test_key_below_24_bytes_is_refused(secret):
    with pytest.raises(ValueError, match="at least 24 random bytes"):
        ReceiverConfig(name="pager", url="http://127.0.0.1/hook", secret=secret)


@pytest.mark.parametrize(
    ("status", "format_name", "result"),
    [
        (204, "standard", "delivered"),
        (202, "pagerduty", "delivered"),
        (400, "standard", "failed"),
        (400, "pagerduty", "rejected"),
        (400, "slack", "rejected"),
        (429, "pagerduty", "failed"),
        (410, "standard", "gone"),
        (500, "slack", "failed"),
    ],
)
def test_status_maps_to_attempt_result(status, format_name, result):
    with Receiver(status) as receiver:
        assert send_once(receiver.url, format=format_name, routing_key="k").result == result


def test_redirect_fails_and_is_not_followed():
    with Receiver() as target, Receiver((307, {"location": target.url})) as receiver:
        assert send_once(receiver.url).result == "failed"
    assert target.attempts == []


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("120", 120), ("9" * 400, MAX_RETRY_AFTER_SECONDS), ("soon", 0), ("-5", 0)],
)
def test_retry_after_parses_seconds(header, seconds):
    with Receiver((429, {"retry-after": header})) as receiver:
        assert send_once(receiver.url).retry_after == seconds


def test_retry_after_parses_http_date():
    with Receiver((503, {"retry-after": formatdate(time.time() + 3600, usegmt=True)})) as receiver:
        assert 3500 < send_once(receiver.url).retry_after <= 3600


def test_unresponsive_receiver_times_out():
    with Receiver(HANG) as receiver:
        assert send_once(receiver.url, timeout="50ms")[:2] == ("failed", "no reply in 0.05 s")


def test_connection_error_does_not_quote_the_url():
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        attempt = send_once(f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}/secret-path")
    assert attempt[:2] == ("failed", "ConnectError")


def test_backoff_is_exponential_capped_and_jittered():
    for failure_count, max_delay in [(0, 1), (3, 8), (10_000, MAX_BACKOFF_SECONDS)]:
        delays = {compute_backoff(failure_count) for _ in range(50)}
        assert len(delays) > 1
        assert all(max_delay / 2 <= delay <= max_delay for delay in delays)
