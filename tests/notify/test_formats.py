import json

import pytest

from calibrant.notify.formats import FORMATS
from calibrant.notify.receiver import Receiver
from tests.support.notices import build_notice


def test_slack_escapes_user_markup():
    body = FORMATS["slack"].render_payload(
        build_notice("firing", summary="<!channel> *a* & <b|c>"), ""
    )
    texts = [block["text"] for block in body["blocks"]]
    assert body["text"] == "Firing: stale_temperature on falls (warning)"
    assert texts[1]["text"] == "&lt;!channel&gt; *a* &amp; &lt;b|c&gt;"
    assert {(text["type"], text["emoji"]) for text in texts} == {("plain_text", False)}


def test_slack_text_objects_stay_within_3000_characters():
    body = FORMATS["slack"].render_payload(build_notice("firing", summary="&" * 5000), "")
    assert max(len(block["text"]["text"]) for block in body["blocks"]) <= 3000


def test_pagerduty_triggers_and_resolves_with_one_dedup_key():
    firing, updated, resolved = (
        FORMATS["pagerduty"].render_payload(build_notice(kind), "key")
        for kind in ("firing", "updated", "resolved")
    )
    assert resolved == {"routing_key": "key", "dedup_key": "a1", "event_action": "resolve"}
    for event in (firing, updated):
        assert event.items() >= {**resolved, "event_action": "trigger"}.items()
        assert event["payload"]["summary"] == "falls: Overconfident: deploy temperature 2.7."
        assert (event["payload"]["source"], event["payload"]["severity"]) == ("falls", "warning")


def test_pagerduty_events_stay_within_size_limits():
    segments = [{"source": "s" * 256}] * 10_000
    event = FORMATS["pagerduty"].render_payload(
        build_notice("firing", summary="x" * 5000, segments=segments), "key"
    )
    assert len(event["payload"]["summary"]) == 1024
    assert len(json.dumps(event)) < 512_000


@pytest.mark.parametrize(
    ("host", "expected_format"),
    [
        ("hooks.slack.com", "slack"),
        ("events.pagerduty.com", "pagerduty"),
        ("events.eu.pagerduty.com", "pagerduty"),
        ("proxy.localhost", "pagerduty"),
    ],
)
def test_format_is_inferred_from_the_host_and_routing_key(host, expected_format):
    assert Receiver(name="r", url="https://localhost/x").format == "standard"
    assert Receiver(name="r", url=f"https://{host}/x", routing_key="key").format == expected_format
