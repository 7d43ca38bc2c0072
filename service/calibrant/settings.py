"""A monitor's settings, as users write them in JSON or YAML."""

import re
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    StrictBool,
    StrictFloat,
    StrictInt,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from calibrant.errors import Invalid

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"
MAX_CLASSES = 1_000
MAX_TEXT_BYTES = 256
#: The units that `ts_format` can name.
UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

_SECONDS_PER_UNIT = {"w": 604_800, "d": 86_400, "h": 3_600, "m": 60, "s": 1, "ms": 0.001}
_DURATION_TERM_PATTERN = r"(\d+(?:\.\d+)?) ?(ms|[wdhms]) ?"


def parse_duration(value: object) -> object:
    """Convert a string such as `90s`, `5m` or `1h30m` to seconds. Return other types unchanged."""
    if not isinstance(value, str):
        return value
    if not re.fullmatch(f"(?:{_DURATION_TERM_PATTERN})+", value):
        # `value` is not echoed: a misindented YAML line, perhaps a secret, continues a string.
        raise ValueError("expected a number of seconds, or a duration such as 90s, 5m, 24h or 30d")
    terms = re.findall(_DURATION_TERM_PATTERN, value)
    return sum(float(count) * _SECONDS_PER_UNIT[unit] for count, unit in terms)


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that divides it exactly. One day is `24h`."""
    for unit, min_count in (("d", 2), ("h", 1), ("m", 1)):
        count, remainder = divmod(seconds, _SECONDS_PER_UNIT[unit])
        if count >= min_count and not remainder:
            return f"{count:.0f}{unit}"
    return f"{seconds:.6f}".rstrip("0").rstrip(".") + "s"


def _validate_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise ValueError(
            f"expected an IANA time zone, such as Europe/Berlin; got {name[:40]!r}"
        ) from None
    return name


@lru_cache(256)
def find_pattern_error(pattern: str) -> str | None:
    """Return why the strptime `pattern` cannot read the times that it writes, or None."""
    sample = datetime(2024, 3, 14, 15, 16, 17, tzinfo=UTC)
    if not re.search("%[YyGcxFD]", pattern.replace("%%", "")):
        return "it has no year, such as %Y"
    try:
        text = sample.strftime(pattern)
        parsed = datetime.strptime(text, pattern).replace(tzinfo=UTC)
    except (ValueError, re.error) as error:
        return str(error).partition(". ")[0][:200]
    # A pattern may leave out the smallest fields, which then are at their lowest.
    fields, lowest = sample.timetuple()[:6], datetime.min.timetuple()[:6]  # noqa: DTZ901
    truncations = [fields[:count] + lowest[count:] for count in range(1, 7)]
    if parsed.timetuple()[:6] not in truncations or parsed.strftime(pattern) != text:
        return f"it would read {sample:%F %T} as {parsed:%F %T}"
    return None


def _convert_boolean_name(name: object) -> object:
    """YAML and JSON read the class names TRUE and FALSE as booleans."""
    return str(name).lower() if isinstance(name, bool) else name


def _validate_unique(names: tuple[str, ...]) -> tuple[str, ...]:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"names must be unique; {name[:40]!r} appears {count} times")
    return names


Duration = Annotated[
    float,
    Field(ge=0.001, le=3650 * 86_400, strict=True),
    BeforeValidator(parse_duration),
    PlainSerializer(format_duration, return_type=str),
    WithJsonSchema({"type": ["string", "number"], "examples": ["5m", "24h"]}),
]
BoundedString = Annotated[
    str,
    Field(min_length=1, max_length=MAX_TEXT_BYTES, coerce_numbers_to_str=True),
    WithJsonSchema({"type": ["string", "number"], "minLength": 1, "maxLength": MAX_TEXT_BYTES}),
]
Proportion = Annotated[float, Field(gt=0, lt=1, strict=True)]
MAX_FACTOR = 1e6
Factor = Annotated[float, Field(ge=1 / MAX_FACTOR, le=MAX_FACTOR, strict=True)]
PoolingMethod = Literal["mean", "max", "last", "learned", "none"]
SegmentColumn = Literal["source", "segment", "horizon"]


class StrictModel(BaseModel):
    """An immutable model that rejects unknown fields, so that a typo is never ignored."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )


class EventSettings(StrictModel):
    pooling: PoolingMethod = "mean"
    """How the steps of an event are pooled into one unit."""
    timeout: Duration = 300.0
    """An event closes when no step has arrived for this long."""
    every: Duration | None = None
    """Groups a source's rows that have no event id into events of this duration, by `ts`."""

    @model_validator(mode="after")
    def _extend_default_timeout(self) -> Self:
        """Default `timeout` to at least `every`, so that no event closes between its steps."""
        if self.every and "timeout" not in self.model_fields_set:
            object.__setattr__(self, "timeout", max(self.timeout, self.every))
        return self


class WindowSettings(StrictModel):
    blocks: int = Field(50, ge=1, le=1_000, strict=True)
    """The number of blocks in the window, including the incomplete one."""
    size: int = Field(100, ge=1, le=10_000_000, strict=True)
    """The number of units in a block."""
    every: Duration | None = None
    """The duration of a block, by `ts`. If set, it replaces `size`."""


class OutcomeSettings(StrictModel):
    timeout: Duration = 30 * 86_400.0
    """How long a prediction waits for its outcome, and an outcome for its prediction."""
    max_pending: int = Field(2_000_000, ge=1, le=100_000_000, strict=True)
    """The maximum number of pending units. Above it, the oldest expire."""
    default: StrictBool | StrictInt | StrictFloat | BoundedString | None = None
    """The outcome assigned to a unit that has none at `timeout`."""


class AlertSettings(StrictModel):
    tolerance: float = Field(1.15, ge=1.01, le=10, strict=True)
    """The factor by which a temperature or scale may differ from the best without an alert."""
    ece_limit: float = Field(0.1, gt=0, le=1, strict=True)
    """`high_ece` fires when the lower bound of the ECE exceeds this."""
    no_data_after: Duration | None = 86_400.0
    """`no_data` fires when predictions or outcomes stop for this long. Null disables it."""


class AbstainSettings(StrictModel):
    quantile: Proportion | None = None
    """The fraction of units to keep. It is converted to a fixed threshold at calibration."""
    threshold: float | None = Field(None, ge=0, strict=True)
    """Abstain when 1 - confidence, the std or the width is above this."""

    @model_validator(mode="after")
    def _validate_single_rule(self) -> Self:
        if self.quantile is not None and self.threshold is not None:
            raise ValueError("set quantile or threshold, not both")
        return self


class ConformalSettings(StrictModel):
    method: Literal["tracking", "split", "aci"] = "tracking"
    """The algorithm that updates the conformal thresholds."""
    step: Proportion = 0.005
    """The step size of `aci`."""


class Settings(StrictModel):
    """A monitor's settings. Every field is optional."""

    classes: (
        Annotated[
            tuple[Annotated[BoundedString, BeforeValidator(_convert_boolean_name)], ...],
            Field(min_length=2, max_length=MAX_CLASSES),
            AfterValidator(_validate_unique),
        ]
        | None
    ) = None
    """Class names, in column order."""
    temperature: Factor = 1.0
    """Divides the logits of class predictions."""
    scale: Factor = 1.0
    """Multiplies the std of Gaussian forecasts."""
    coverage: float = Field(0.9, ge=0.01, le=0.9999, strict=True)
    """The conformal target, and the level of `lower` and `upper`."""
    columns: dict[BoundedString, BoundedString | None] = Field(
        default_factory=dict, max_length=2 * MAX_CLASSES
    )
    """Maps standard column names to the names in the input, or to null to ignore a column."""
    timezone: Annotated[BoundedString, AfterValidator(_validate_timezone)] = "UTC"
    """The IANA time zone of timestamps that have no UTC offset."""
    ts_format: BoundedString | None = None
    """A strptime pattern for `ts`, or the unit of a numeric one: `s`, `ms`, `us` or `ns`."""
    segment_by: Annotated[tuple[SegmentColumn, ...], AfterValidator(_validate_unique)] = (
        "source",
        "segment",
        "horizon",
    )
    """The columns whose values identify a segment."""
    events: EventSettings = EventSettings()
    window: WindowSettings = WindowSettings()
    outcomes: OutcomeSettings = OutcomeSettings()
    alerts: AlertSettings = AlertSettings()
    abstain: AbstainSettings = AbstainSettings()
    conformal: ConformalSettings = ConformalSettings()

    @classmethod
    def parse_mapping(cls, data: object, *, stored_ts_format: str | None = None) -> Self:
        """Validate a user's settings, or raise `Invalid` with the path of the offending one.

        Stored settings are loaded with `model_validate`, which accepts any `ts_format`, as earlier
        releases did. Here an invalid one is accepted only if it is the `stored_ts_format`.
        """
        try:
            settings = cls.model_validate(data)
        except ValidationError as error:
            raise convert_validation_error(error) from None
        pattern = settings.ts_format
        is_new_pattern = pattern and pattern != stored_ts_format and pattern not in UNITS_PER_SECOND
        if is_new_pattern and (reason := find_pattern_error(pattern)):
            raise Invalid(f"ts_format: expected s, ms, us, ns or a strptime pattern, but {reason}")
        return settings

    def apply_patch(self, patch: Mapping[str, Any]) -> Self:
        """Return a copy with `patch` merged in.

        None restores a default, except that it disables `alerts.no_data_after` and an entry of
        `columns`, which an empty string removes. Setting one `abstain` rule clears the other, and
        setting `window.size` clears `window.every`.
        """
        current = self.model_dump(mode="json")
        abstain = patch.get("abstain")
        if isinstance(abstain, Mapping) and any(value is not None for value in abstain.values()):
            current["abstain"] = dict.fromkeys(current["abstain"])
        # Leave a default `events.timeout` unset, so that a new `events.every` can extend it.
        if self.events == EventSettings(pooling=self.events.pooling):
            current["events"] = {"pooling": self.events.pooling, "every": None}
        if isinstance(window := patch.get("window"), Mapping) and "size" in window:
            current["window"]["every"] = None
        merged = _merge_patch(current, patch)
        if isinstance(columns := patch.get("columns"), Mapping):
            entries = {**self.columns, **columns}.items()
            merged["columns"] = {name: value for name, value in entries if value != ""}
        return self.parse_mapping(merged, stored_ts_format=self.ts_format)


def _merge_patch(current: dict[str, Any], patch: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(current)
    for name, value in patch.items():
        if isinstance(value, Mapping) and isinstance(current.get(name), dict):
            merged[name] = _merge_patch(current[name], value)
        elif value is None and name in current and name != "no_data_after":
            del merged[name]
        else:
            merged[name] = value
    return merged


def convert_validation_error(error: ValidationError) -> Invalid:
    """Convert pydantic's first error to an `Invalid` that starts with the setting's path."""
    first_error = error.errors()[0]
    path = ".".join(str(part) for part in first_error["loc"])
    reason = first_error["msg"].removeprefix("Value error, ")
    if first_error["type"] == "extra_forbidden":
        # YAML parses `key:value` without a space as one key. Strip the value; it may be a secret.
        path, *value = re.split("[:=]", path)
        reason = "write a colon and then a space" if value else "there is no such setting"
    return Invalid(f"{path}: {reason}" if path else reason)


def validate_monitor_name(name: str) -> str:
    """Return `name`, or raise `Invalid` if it does not match `NAME_PATTERN`."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise Invalid(
            "a monitor's name has 1 to 64 letters, digits, '_', '.' or '-', "
            "and starts with a letter or digit"
        )
    return name
