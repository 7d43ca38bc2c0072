"""The changes that a sender makes to an outbox. Tags and field names are stored in the journal."""

from typing import NotRequired, TypedDict

import msgspec

from calibrant.engine.records import Delivery
from calibrant.report import Notice


class Message(TypedDict):
    """A notice, with the id that every attempt to send it carries."""

    id: str
    notice: Notice


class ReceiverQueue(TypedDict):
    """One receiver's state in an outbox.

    Attributes:
        open_alert_ids: The alerts whose resolution the receiver must get.
        failure_count: The failed attempts at the first message.
        due_at: The earliest time of the next attempt.
        is_claimed: Whether a replica is sending the first message.
        removed_at: When the receiver was first absent from the configuration.
        rejected: For each alert whose latest message the receiver rejected, that message.
    """

    severities: list[str]
    messages: list[Message]
    open_alert_ids: list[str]
    failure_count: int
    due_at: float
    is_claimed: bool
    removed_at: float | None
    rejected: NotRequired[list[Message]]


class Route(msgspec.Struct, tag="Route"):
    """Announces `messages`: queues them for each receiver that accepts their severity.

    Nothing is sent before this is journaled. It holds the whole messages so that a replay with
    another detector, which may raise other incidents, still knows what receivers were told.

    Attributes:
        receivers: The severities that each configured receiver accepts, by name.
        retry_rejected: Whether to queue rejected messages again, as after a start, when a
            receiver's URL or routing key may have been corrected.
    """

    receivers: dict[str, list[str]]
    messages: list[Message]
    retry_rejected: bool = False


class Claim(msgspec.Struct, tag="Claim"):
    """Reserves a message for one replica until the time `until`."""

    message_id: str
    until: float


class Postpone(msgspec.Struct, tag="Postpone"):
    """Records a failed attempt, to be retried at the time `until`."""

    message_id: str
    until: float


class Finish(msgspec.Struct, tag="Finish"):
    """Dequeues a message that the receiver accepted or rejected."""

    message_id: str
    accepted: bool


class Handoff(msgspec.Struct, tag="Handoff"):
    """Takes over the unsent messages of a deleted monitor, by receiver name."""

    queues: dict[str, ReceiverQueue]


type Change = Route | Claim | Postpone | Finish | Handoff


def build_delivery_record(change: Change, time: float, receiver: str = "") -> Delivery:
    """Wrap `change` in a record. `Route` and `Handoff` have no `receiver`."""
    return Delivery(time=time, receiver=receiver, change=msgspec.to_builtins(change))


def decode_change(record: Delivery) -> Change:
    change: Change = msgspec.convert(record.change, Change)
    return change


def get_alert_id(message: Message) -> str:
    return message["notice"]["data"]["id"]
