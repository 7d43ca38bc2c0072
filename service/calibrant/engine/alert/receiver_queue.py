"""Operations on one receiver's queue of messages."""

from calibrant.engine.alert.delivery import (
    Claim,
    Finish,
    Message,
    Postpone,
    ReceiverQueue,
    get_alert_id,
)

#: A longer queue is compacted; see `enqueue_message`.
MAX_QUEUE_LENGTH = 100


def create_queue() -> ReceiverQueue:
    return ReceiverQueue(
        severities=[],
        messages=[],
        open_alert_ids=[],
        failure_count=0,
        due_at=0.0,
        is_claimed=False,
        removed_at=None,
    )


def offer_message(queue: ReceiverQueue, message: Message) -> None:
    """Queue `message` if it concerns the receiver, as firing or updated by what it already has."""
    alert_id, notice = get_alert_id(message), message["notice"].copy()
    if alert_id in queue["open_alert_ids"]:
        if notice["type"] == "alert.resolved":
            queue["open_alert_ids"].remove(alert_id)
        else:
            notice["type"] = "alert.updated"
    elif notice["type"] != "alert.resolved" and notice["data"]["severity"] in queue["severities"]:
        queue["open_alert_ids"].append(alert_id)
        notice["type"] = "alert.firing"
    else:
        return
    enqueue_message(queue["messages"], Message(id=message["id"], notice=notice))


def enqueue_message(messages: list[Message], message: Message) -> None:
    """Append `message`, and compact the list if it exceeds `MAX_QUEUE_LENGTH`.

    Superseded updates are dropped first, then the oldest incident that both opened and resolved
    unsent. The first message may be in flight, so it is kept.
    """
    messages.append(message)
    if len(messages) <= MAX_QUEUE_LENGTH:
        return
    latest = {get_alert_id(each): each for each in messages}
    unsent_ids = (
        get_alert_id(each)
        for each in messages[1:]
        if each["notice"]["type"] == "alert.firing"
        and latest[get_alert_id(each)]["notice"]["type"] == "alert.resolved"
    )
    current = [
        each
        for each in messages[1:]
        if each["notice"]["type"] != "alert.updated" or each is latest[get_alert_id(each)]
    ]
    dropped_id = next(unsent_ids, None) if len(current) >= MAX_QUEUE_LENGTH else None
    messages[1:] = _omit_alert(current, dropped_id)


def apply_attempt(queue: ReceiverQueue, change: Claim | Postpone | Finish) -> None:
    """Record progress with the first message. A change about any other is stale, and ignored."""
    if not queue["messages"] or queue["messages"][0]["id"] != change.message_id:
        return
    if isinstance(change, Claim):
        queue["is_claimed"], queue["due_at"] = True, change.until
    elif isinstance(change, Postpone):
        queue["is_claimed"], queue["due_at"] = False, change.until
        queue["failure_count"] += 1
    else:
        message = queue["messages"].pop(0)
        queue["is_claimed"], queue["due_at"], queue["failure_count"] = False, 0.0, 0
        rejected = _omit_alert(queue.get("rejected", []), get_alert_id(message))
        queue["rejected"] = (
            rejected if change.accepted else [*rejected, message][-MAX_QUEUE_LENGTH:]
        )


def requeue_rejected(queue: ReceiverQueue) -> None:
    """Put the rejected messages back at the front, since they precede every queued one."""
    queue["messages"][:0] = queue.pop("rejected", [])


def remove_alert(queue: ReceiverQueue, alert_id: str) -> None:
    """Drop the queued messages about an alert, and expect no resolution of it."""
    queue["messages"] = _omit_alert(queue["messages"], alert_id)
    queue["open_alert_ids"] = [each for each in queue["open_alert_ids"] if each != alert_id]


def _omit_alert(messages: list[Message], alert_id: str | None) -> list[Message]:
    return [each for each in messages if get_alert_id(each) != alert_id]
