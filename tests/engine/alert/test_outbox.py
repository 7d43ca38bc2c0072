import json
import math
import random
import re
from collections import defaultdict

import pytest

from calibrant.engine.alert.delivery import Claim, Finish, Postpone, decode_change
from calibrant.engine.alert.outbox import REMOVED_RECEIVER_RETENTION, Outbox
from calibrant.engine.alert.receiver_queue import MAX_QUEUE_LENGTH
from tests.support.notices import build_notice

PAGER = {"pager": ["warning"]}
BOTH = {**PAGER, "chat": ["warning", "info"]}


def route_messages(outbox, receivers=PAGER, now=0.0):
    outbox.apply_change(outbox.build_route(receivers), "", now)


def finish_message(outbox, receiver="pager", accepted=True):
    message = outbox.queues[receiver]["messages"][0]
    outbox.apply_change(Finish(message["id"], accepted), receiver, 0.0)
    return message["notice"]


def drain_queue(outbox, receiver="pager"):
    sent = [finish_message(outbox, receiver) for _ in list(outbox.queues[receiver]["messages"])]
    return [(each["type"].removeprefix("alert."), each["data"]["id"]) for each in sent]


def build_outbox(*notices, receivers=PAGER):
    outbox = Outbox()
    outbox.add_notices(notices, 0.0)
    route_messages(outbox, receivers)
    return outbox


def test_each_receiver_gets_notices_in_order():
    outbox = build_outbox(
        build_notice("firing"), build_notice("updated"), build_notice("resolved"), receivers=BOTH
    )
    lifecycle = [("firing", "a1"), ("updated", "a1"), ("resolved", "a1")]
    assert drain_queue(outbox) == lifecycle
    assert outbox.get_backlog()["waiting"] == {"pager": 0, "chat": 3}
    assert drain_queue(outbox, "chat") == lifecycle
    assert outbox.get_backlog() is None


def test_warning_only_receiver_gets_alert_once_it_becomes_warning():
    outbox = build_outbox(
        build_notice("firing", "info-only", severity="info"),
        build_notice("resolved", "info-only", severity="info"),
        build_notice("firing", severity="info"),
        build_notice("updated"),
        build_notice("resolved", severity="info"),
    )
    assert drain_queue(outbox) == [("firing", "a1"), ("resolved", "a1")]


def test_silence_suppresses_notices_then_releases_latest():
    outbox = Outbox()
    outbox.silenced_until = 60.0
    outbox.add_notices([build_notice("firing"), build_notice("updated", suggested=3.0)], 0.0)
    outbox.add_notices(
        [build_notice("firing", "transient"), build_notice("resolved", "transient")], 1.0
    )
    outbox.add_notices([], 59.0)
    assert outbox.get_backlog() is None
    assert outbox.get_next_deadline() == 60.0
    outbox.add_notices([], 60.0)
    route_messages(outbox)
    sent = finish_message(outbox)
    assert (sent["type"], sent["data"]["suggested"]) == ("alert.firing", 3.0)
    assert drain_queue(outbox) == []
    assert outbox.get_next_deadline() == math.inf


def test_silence_does_not_suppress_resolution():
    outbox = build_outbox(build_notice("firing"))
    outbox.silenced_until = 60.0
    outbox.add_notices([build_notice("updated"), build_notice("resolved")], 1.0)
    route_messages(outbox)
    assert drain_queue(outbox) == [("firing", "a1"), ("resolved", "a1")]


def test_new_receiver_gets_only_firing_alerts():
    outbox = build_outbox(
        build_notice("firing", "old"), build_notice("resolved", "old"), build_notice("firing")
    )
    route_messages(outbox, BOTH)
    route_messages(outbox, BOTH)
    assert drain_queue(outbox, "chat") == [("firing", "a1")]


def test_removed_receiver_queue_is_kept_until_retention_ends():
    outbox = build_outbox(build_notice("firing"), receivers=BOTH)
    outbox.add_notices([build_notice("resolved")], 1.0)
    route_messages(outbox, PAGER, now=2 * REMOVED_RECEIVER_RETENTION)
    assert outbox.get_backlog()["waiting"]["chat"] == 2
    route_messages(outbox, PAGER, now=3 * REMOVED_RECEIVER_RETENTION)
    assert list(outbox.queues) == ["pager"]


def test_stale_change_does_not_affect_next_message():
    outbox = build_outbox(build_notice("firing"), build_notice("resolved"))
    first = outbox.queues["pager"]["messages"][0]["id"]
    outbox.apply_change(Claim(first, 25.0), "pager", 0.0)
    assert outbox.get_backlog()["due"] == {"pager": 25.0}
    finish_message(outbox)
    for stale_change in (Finish(first, True), Postpone(first, 99.0)):
        outbox.apply_change(stale_change, "pager", 30.0)
    backlog = outbox.get_backlog()
    assert (backlog["waiting"], backlog["due"]) == ({"pager": 1}, {"pager": 0.0})


def test_rejected_message_blocks_no_other_and_is_resent_on_request():
    outbox = build_outbox(build_notice("firing"), build_notice("firing", "a2"))
    finish_message(outbox, accepted=False)
    assert drain_queue(outbox) == [("firing", "a2")]
    route_messages(outbox)
    assert outbox.get_backlog()["waiting"] == {"pager": 0}
    assert outbox.get_backlog()["rejected"] == {"pager": 1}
    outbox.add_notices([build_notice("resolved")], 0.0)
    outbox.apply_change(outbox.build_route(PAGER, retry_rejected=True), "", 0.0)
    assert drain_queue(outbox) == [("firing", "a1"), ("resolved", "a1")]
    assert outbox.get_backlog()["rejected"] == {}


@pytest.mark.parametrize(("accepted", "expected"), [(True, []), (False, [("resolved", "a1")])])
def test_later_message_supersedes_rejected_one(accepted, expected):
    outbox = build_outbox(build_notice("firing"), build_notice("resolved"))
    finish_message(outbox, accepted=False)
    finish_message(outbox, accepted=accepted)
    assert (outbox.get_backlog() is None) == accepted
    outbox.apply_change(outbox.build_route(PAGER, retry_rejected=True), "", 0.0)
    assert drain_queue(outbox) == expected


def test_orphan_outbox_resolves_alerts_of_deleted_monitor():
    outbox = build_outbox(
        build_notice("firing"), build_notice("firing", "info-only", severity="info")
    )
    finish_message(outbox)
    before = json.dumps(outbox.dump_state())
    orphan_outbox = Outbox()
    orphan_outbox.apply_change(decode_change(outbox.build_handoff_record(5.0)), "", 5.0)
    assert drain_queue(orphan_outbox) == [("resolved", "a1")]
    assert json.dumps(outbox.dump_state()) == before
    assert Outbox().build_handoff_record(5.0) is None


@pytest.mark.parametrize("is_routed", [True, False])
def test_compaction_bounds_queue_and_keeps_open_alerts_and_resolutions(is_routed):
    outbox = build_outbox(build_notice("firing", "delivered"))
    finish_message(outbox)
    outbox.add_notices([build_notice("firing", "open"), build_notice("resolved", "delivered")], 0.0)
    for number in range(3 * MAX_QUEUE_LENGTH):
        transient = [build_notice(kind, f"b{number}") for kind in ("firing", "updated", "resolved")]
        outbox.add_notices([*transient, build_notice("updated", "open", at_unit=number)], 0.0)
        if is_routed:
            route_messages(outbox)
        assert len(outbox.unrouted) + len(outbox.queues["pager"]["messages"]) <= MAX_QUEUE_LENGTH
    route_messages(outbox)
    assert (
        outbox.queues["pager"]["messages"][-1]["notice"]["data"]["at_unit"]
        == 3 * MAX_QUEUE_LENGTH - 1
    )
    assert drain_queue(outbox)[:2] == [("firing", "open"), ("resolved", "delivered")]


@pytest.mark.parametrize("seed", range(20))
def test_notice_sequence_is_firing_updates_resolved_under_random_operations(seed):
    rng = random.Random(seed)
    outbox, firing, silenced_until, sequences = Outbox(), [], None, defaultdict(str)
    delivery_rate = rng.choice([0.01, 0.1, 0.5])

    def deliver_message(receiver):
        sent = finish_message(outbox, receiver)
        sequences[receiver, sent["data"]["id"]] += sent["type"].removeprefix("alert.")[0]

    for now in range(600):
        severity = rng.choice(["warning", "info"])
        kind = rng.choice(["firing", "updated", "resolved"]) if firing else "firing"
        if kind == "firing" and len(firing) < 8:
            firing.append(alert := f"a{now}")
        elif kind == "updated":
            alert = rng.choice(firing)
        else:
            kind, alert = "resolved", firing.pop(rng.randrange(len(firing)))
        silenced_until = now + 20 if rng.random() < 0.02 else silenced_until
        outbox.silenced_until = silenced_until
        outbox.add_notices([], now)
        outbox.add_notices([build_notice(kind, alert, severity=severity)], now)
        if rng.random() < 0.3:
            route_messages(outbox, rng.choice([PAGER, BOTH]))
        for receiver, queue in outbox.queues.items():
            if queue["messages"] and rng.random() < delivery_rate:
                deliver_message(receiver)
        if rng.random() < 0.01:
            state, outbox = json.loads(json.dumps(outbox.dump_state())), Outbox()
            outbox.load_state(state)

    outbox.silenced_until = None
    outbox.add_notices([], now)
    route_messages(outbox, BOTH)
    for receiver, queue in outbox.queues.items():
        while queue["messages"]:
            deliver_message(receiver)
    assert all(("chat", alert) in sequences for alert in firing)
    for (_, alert), sequence in sequences.items():
        assert re.fullmatch("fu*" if alert in firing else "fu*r", sequence)
