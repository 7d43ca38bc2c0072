"""Request and response schemas that only the HTTP API uses."""

from datetime import datetime
from typing import Self, TypedDict

from pydantic import Field, model_validator

from calibrant.report import Alert, Block, SegmentReport, Summary
from calibrant.settings import Duration, StrictModel


class MonitorPage(TypedDict):
    """Pass `next` as `after` for the following page. It is null on the last."""

    monitors: list[Summary]
    next: str | None


class BlockList(TypedDict):
    blocks: list[Block]


class SegmentList(TypedDict):
    segments: list[SegmentReport]


class AlertList(TypedDict):
    alerts: list[Alert]


class Status(TypedDict):
    status: str


class SilenceRequest(StrictModel):
    """Exactly one of `until` and `for` is required."""

    until: datetime | None = None
    """A date and time, or Unix seconds. Null ends the silence."""
    duration: Duration | None = Field(None, alias="for")
    """The duration of the silence, starting now."""

    @model_validator(mode="after")
    def _require_one_field(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError('expected exactly one of "until" and "for", as in {"for": "2h"}')
        return self
