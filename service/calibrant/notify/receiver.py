"""A webhook receiver's configuration."""

import os
import re
from base64 import b64decode
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AnyHttpUrl,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)

from calibrant.notify.formats import FORMATS
from calibrant.settings import NAME_PATTERN, BoundedString, Duration, StrictModel

#: The minimum that the Standard Webhooks specification sets.
_MIN_KEY_BYTES = 24


def _resolve_secret(value: object) -> object:
    """Return the stripped text of a literal secret, `{env: NAME}` or `{file: PATH}`."""
    match value:
        case {"env": str(name)}:
            if name not in os.environ:
                raise ValueError(f"the variable {name} is not set")
            value = os.environ[name]
        case {"file": str(path)}:
            try:
                value = Path(path).read_text(encoding="utf-8")
            except OSError as error:
                raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if isinstance(value, str) and not value.strip():
        raise ValueError("the value is empty")
    return value.strip() if isinstance(value, str) else value


def validate_http_url(url: SecretStr) -> SecretStr:
    try:
        return SecretStr(str(AnyHttpUrl(url.get_secret_value())))
    except ValidationError:
        raise ValueError("expected an http:// or https:// URL") from None


def decode_signing_keys(secret: SecretStr) -> list[bytes]:
    """Return the keys in `secret`. A line break within a key, as `openssl` writes, is ignored."""
    texts = re.split(r"\s+(?=whsec_)|(?<==)\s+| +", secret.get_secret_value())
    # Standard Webhooks verifiers accept a key without its prefix or its padding.
    return [b64decode(text.removeprefix("whsec_") + "==") for text in texts]


def _validate_signing_keys(secret: SecretStr) -> SecretStr:
    with suppress(ValueError):
        if all(len(key) >= _MIN_KEY_BYTES for key in decode_signing_keys(secret)):
            return secret
    raise ValueError(
        f"expected whsec_ followed by at least {_MIN_KEY_BYTES} random bytes in base64, "
        "such as the output of `openssl rand -base64 32`"
    )


Secret = Annotated[SecretStr, BeforeValidator(_resolve_secret)]
SigningSecret = Annotated[Secret, AfterValidator(_validate_signing_keys)]


class Receiver(StrictModel):
    name: str = Field(pattern=NAME_PATTERN)
    """Identifies the receiver in logs, metrics and the journal, which never contain its URL."""
    url: Annotated[Secret, AfterValidator(validate_http_url)]
    routing_key: Secret | None = None
    format: str = Field(default_factory=lambda fields: _infer_format(fields))
    secret: SigningSecret | None = None
    """The signing key, or two keys separated by a space during rotation."""
    monitors: tuple[BoundedString, ...] = ("*",)
    """Monitor names or shell-style patterns."""
    severities: tuple[Literal["warning", "info"], ...] = ("warning",)
    timeout: Duration = 15.0

    def matches_monitor(self, monitor: str) -> bool:
        return any(fnmatchcase(monitor, pattern) for pattern in self.monitors)

    @field_validator("format")
    @classmethod
    def _validate_format(cls, name: str) -> str:
        if name not in FORMATS:
            raise ValueError(f"expected one of {', '.join(FORMATS)}, got {name[:40]!r}")
        return name

    @model_validator(mode="after")
    def _require_routing_key(self) -> Self:
        if FORMATS[self.format].requires_routing_key and self.routing_key is None:
            raise ValueError(f"the {self.format} format requires a routing_key")
        return self


def _infer_format(fields: dict[str, Any]) -> str:
    """Return the format that the URL's host or a routing key implies."""
    host = AnyHttpUrl(url.get_secret_value()).host if (url := fields.get("url")) else None
    for name, candidate in FORMATS.items():
        if host in candidate.hosts or (
            candidate.requires_routing_key and fields.get("routing_key")
        ):
            return name
    return "standard"
