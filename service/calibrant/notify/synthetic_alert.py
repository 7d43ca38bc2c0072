"""Sends a synthetic alert, for `calibrant test-webhook`."""

import time
import uuid

from calibrant.notify.receiver import Receiver
from calibrant.notify.sender import DeliveryAttempt, Sender
from calibrant.report import Alert, Notice, format_rfc3339


async def send_test_alert(receiver: Receiver) -> DeliveryAttempt:
    """Fire a test alert and, if it is delivered, resolve it so that no incident stays open."""
    now, alert_id = format_rfc3339(time.time()), f"test-{uuid.uuid4().hex}"
    alert = Alert(
        id=alert_id,
        monitor="calibrant-test",
        kind="stale_temperature",
        status="firing",
        severity="warning",
        summary="This is a test of the receiver, and nothing needs doing.",
        action="wait",
        direction="overconfident",
        overall=True,
        segments=[],
        at_unit=0,
        started_at=now,
        resolved_at=None,
        drift_since=None,
        deployed=1.0,
        suggested=2.0,
    )
    resolved: Alert = {**alert, "status": "resolved", "resolved_at": now}
    sender = Sender(receiver)
    try:
        firing = Notice(type="alert.firing", timestamp=now, data=alert)
        attempt = await sender.send_notice(f"msg_{alert_id}-1", firing)
        if attempt.result != "delivered":
            return attempt
        resolution = Notice(type="alert.resolved", timestamp=now, data=resolved)
        return await sender.send_notice(f"msg_{alert_id}-2", resolution)
    finally:
        await sender.close()
