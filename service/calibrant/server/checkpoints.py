"""The routes with which `calibrant send` finds out which rows of a file a monitor already has."""

from functools import partial
from typing import Annotated, Any, TypedDict

import numpy as np
from fastapi import APIRouter
from pydantic import Base64Bytes, Field, ValidationError

from calibrant.engine.join.checkpoints import MAX_CHECKPOINTS
from calibrant.engine.join.slots import MAX_HISTORY_KEYS
from calibrant.engine.monitor import Monitor
from calibrant.errors import Invalid
from calibrant.server.dependencies import JsonWrite, Service
from calibrant.server.monitors import JsonResponse, MonitorName
from calibrant.settings import StrictModel, convert_validation_error

_Name = Annotated[str, Field(min_length=1, max_length=192)]
_Count = Annotated[int, Field(ge=0, lt=2**53, strict=True)]

router = APIRouter(prefix="/v1/monitors", tags=["Rows"])


class CheckpointList(TypedDict):
    counts: dict[str, int]


class CheckpointChange(StrictModel):
    counts: dict[_Name, _Count] = Field(max_length=MAX_CHECKPOINTS)
    """The new count of each named checkpoint. 0 deletes it."""
    after_key: _Name | None = None
    """Defers the change until the rows with this `Idempotency-Key` are accepted."""


class KeyLookup(StrictModel):
    keys: Base64Bytes = Field(strict=False)
    """Little-endian 64-bit hashes of ids, events and times."""
    insert_count: _Count = 0
    """Treats as forgotten the keys that this many new ones would evict."""


class KeyLookupResult(TypedDict):
    """`is_remembered` is base64 of one byte for each key. `has_evicted` is about any key."""

    is_remembered: bytes
    has_evicted: bool


def _describe_body(model: type[StrictModel]) -> dict[str, Any]:
    content = {"application/json": {"schema": model.model_json_schema()}}
    return {"requestBody": {"required": True, "content": content}}


def _parse_body[Model: StrictModel](model: type[Model], body: dict[str, Any]) -> Model:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        raise convert_validation_error(error) from None


@router.get("/{name}/checkpoints", response_model=CheckpointList)
async def list_checkpoints(service: Service, name: MonitorName) -> JsonResponse:
    """How far each file has been sent."""
    counts = await service.query_monitor(name, lambda monitor: dict(monitor.checkpoints.counts))
    return JsonResponse(CheckpointList(counts=counts))


@router.patch(
    "/{name}/checkpoints", status_code=204, openapi_extra=_describe_body(CheckpointChange)
)
async def change_checkpoints(service: Service, name: MonitorName, write: JsonWrite) -> None:
    """Set the checkpoints in the body. As rows do, this creates a monitor that does not exist."""
    change = _parse_body(CheckpointChange, write.body)
    await service.write_checkpoints(name, change.counts, change.after_key, write.key)


@router.post(
    "/{name}/keys/lookup", response_model=KeyLookupResult, openapi_extra=_describe_body(KeyLookup)
)
async def look_up_keys(service: Service, name: MonitorName, request: JsonWrite) -> JsonResponse:
    """Which of the given keys are pending or were recently scored. It changes nothing."""
    lookup = await service.run_decoding(lambda: _parse_body(KeyLookup, request.body))
    if len(lookup.keys) % 8:
        raise Invalid("keys must be base64 of 8 bytes for each key")
    return JsonResponse(await service.query_monitor(name, partial(_find_keys, lookup)))


def _find_keys(lookup: KeyLookup, monitor: Monitor) -> KeyLookupResult:
    join = monitor.join
    insert_count = join.get_counter("history_inserts")
    # The history is a ring buffer that starts at slot 1.
    finished = np.roll(join.history_index["key"][1:], -insert_count)
    finished = finished[finished != 0]
    evicted_count = max(len(finished) + lookup.insert_count - MAX_HISTORY_KEYS, 0)
    pending = (index["key"] for index in (join.id_index, join.time_index, join.event_index))
    remembered = np.concatenate([[0], finished[evicted_count:], *pending])
    remembered.sort()
    keys = np.frombuffer(lookup.keys, "<i8")
    nearest = remembered[np.searchsorted(remembered, keys).clip(max=len(remembered) - 1)]
    return KeyLookupResult(
        is_remembered=((nearest == keys) & (keys != 0)).tobytes(),
        has_evicted=insert_count > MAX_HISTORY_KEYS,
    )
