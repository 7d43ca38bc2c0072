"""Webhook payload formats. To add a format, add an entry to `FORMATS`."""

import html
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from calibrant.report import Notice


@dataclass(frozen=True)
class PayloadFormat:
    #: Takes a notice and the receiver's routing key.
    render_payload: Callable[[Notice, str], Mapping[str, object]]
    #: Receivers with a URL on these hosts default to this format.
    hosts: tuple[str, ...] = ()
    #: HTTP statuses after which the service asks for no retry of the same payload.
    rejection_statuses: tuple[int, ...] = ()
    requires_routing_key: bool = False


def _render_standard(notice: Notice, _: str) -> Notice:
    return notice


def _render_slack(notice: Notice, _: str) -> dict[str, object]:
    """Render plain text: summaries quote source names, which must not become markup or mentions."""
    alert = notice["data"]
    status = notice["type"].removeprefix("alert.").capitalize()
    title = f"{status}: {alert['kind']} on {alert['monitor']} ({alert['severity']})"
    # A text object is limited to 3,000 characters, and escaping expands one to at most five.
    lines = [html.escape(line[:600], quote=False) for line in (title, alert["summary"])]
    return {
        "text": lines[0],
        "mrkdwn": False,
        "blocks": [
            {"type": "section", "text": {"type": "plain_text", "text": line, "emoji": False}}
            for line in lines
        ],
    }


def _render_pagerduty(notice: Notice, routing_key: str) -> dict[str, object]:
    """Render an Events API v2 event. An update is another trigger with the same `dedup_key`."""
    alert = notice["data"]
    event = {"routing_key": routing_key, "dedup_key": alert["id"]}
    if notice["type"] == "alert.resolved":
        return {**event, "event_action": "resolve"}
    return {
        **event,
        "event_action": "trigger",
        "client": "calibrant",
        "payload": {
            "summary": f"{alert['monitor']}: {alert['summary']}"[:1024],
            "source": alert["monitor"],
            "severity": alert["severity"],
            "timestamp": notice["timestamp"],
            "class": alert["kind"],
            # An event is limited to 512 KB, which the full list of segments could exceed.
            "custom_details": {**alert, "segments": alert["segments"][:50]},
        },
    }


FORMATS = {
    "standard": PayloadFormat(_render_standard),
    "slack": PayloadFormat(_render_slack, hosts=("hooks.slack.com",), rejection_statuses=(400,)),
    "pagerduty": PayloadFormat(
        _render_pagerduty,
        hosts=("events.pagerduty.com", "events.eu.pagerduty.com"),
        rejection_statuses=(400,),
        requires_routing_key=True,
    ),
}
