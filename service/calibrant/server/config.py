"""The server's configuration. Flags override `CALIBRANT_*` variables, which override the file."""

import hashlib
import ipaddress
import re
import ssl
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    FilePath,
    SecretStr,
    ValidationError,
    create_model,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from calibrant.errors import Invalid
from calibrant.notify.receiver import Receiver, Secret, SigningSecret, validate_http_url
from calibrant.runtime.memory import DEFAULT_MAX_BYTES, RESERVED_BYTES
from calibrant.server.config_file import read_config_mapping
from calibrant.settings import (
    BoundedString,
    Settings,
    StrictModel,
    convert_validation_error,
    validate_monitor_name,
)
from calibrant.store import StoreLocation

ENV_PREFIX = "CALIBRANT_"
#: Keys whose value may also be read from the file that `CALIBRANT_<KEY>_FILE` names.
_SECRET_KEYS = ("admin_token", "ingest_token", "read_token", "webhook_secret", "webhook", "nats")
_FILE_ONLY_KEYS = ("monitors", "receivers")


def _wrap_in_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _split_urls(url_lists: tuple[SecretStr, ...]) -> tuple[SecretStr, ...]:
    """Split at commas and spaces, but not at a comma in a URL's query."""
    separator = r"[\s,]+(?=[a-z]+://|[\w.-]+:\d+(?:,|$))"
    urls = (url for text in url_lists for url in re.split(separator, text.get_secret_value()))
    return tuple(SecretStr(url) for url in urls)


def _validate_token(token: SecretStr) -> SecretStr:
    if not re.fullmatch("[!-~]+", token.get_secret_value()):
        raise ValueError("a token must be printable ASCII with no spaces")
    return token


def _expand_binary_suffix(value: object) -> object:
    """Accept Kubernetes' notation, such as `4Gi` for `4GiB`."""
    return f"{value}B" if isinstance(value, str) and value.endswith("i") else value


def _validate_memory_size(size: ByteSize) -> ByteSize:
    if size <= RESERVED_BYTES:
        raise ValueError(f"must exceed the {RESERVED_BYTES >> 30} GiB that the process needs")
    return size


MemorySize = Annotated[
    ByteSize, BeforeValidator(_expand_binary_suffix), AfterValidator(_validate_memory_size)
]
Urls = Annotated[tuple[Secret, ...], BeforeValidator(_wrap_in_list), AfterValidator(_split_urls)]
Token = Annotated[Secret, AfterValidator(_validate_token)]


class Config(StrictModel):
    host: BoundedString = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65_535)
    data_dir: Path = Path("calibrant-data")
    tls_cert: FilePath | None = None
    tls_key: FilePath | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    access_log: bool = False
    max_memory: MemorySize = ByteSize(DEFAULT_MAX_BYTES)

    admin_token: Token | None = None
    ingest_token: Token | None = None
    read_token: Token | None = None

    webhook: Annotated[Urls, AfterValidator(lambda urls: tuple(map(validate_http_url, urls)))] = ()
    webhook_secret: SigningSecret | None = None
    receivers: tuple[Receiver, ...] = ()
    monitors: dict[BoundedString, dict[str, Any] | None] = Field(default_factory=dict)

    nats: Urls = ()
    nats_creds: FilePath | None = None
    nats_ca: FilePath | None = None
    nats_cert: FilePath | None = None
    nats_key: FilePath | None = None

    @classmethod
    def load(cls, file: Path | None = None, **flags: object) -> Self:
        """Merge and validate all sources, or raise `Invalid`. A flag of None or [] is unset."""
        environment = _read_environment()
        default_file = environment.pop("config", None)
        file = file or default_file
        file_values = {
            key: value
            for key, value in (read_config_mapping(Path(file)) if file else {}).items()
            # A key with no value is unset, but an unknown one must still fail validation.
            if value is not None or key not in cls.model_fields
        }
        flag_values = {key: value for key, value in flags.items() if value not in (None, [])}
        try:
            return cls.model_validate(file_values | environment | flag_values)
        except ValidationError as error:
            raise convert_validation_error(error) from None

    @property
    def location(self) -> StoreLocation:
        return StoreLocation(
            data_dir=self.data_dir,
            nats=tuple(url.get_secret_value() for url in self.nats),
            nats_creds=self.nats_creds,
            nats_ca=self.nats_ca,
            nats_cert=self.nats_cert,
            nats_key=self.nats_key,
        )

    @property
    def all_receivers(self) -> list[Receiver]:
        """`receivers`, then one per `webhook` URL. `webhook_secret` is the default secret."""
        # Queues are keyed by receiver name, so a name must not depend on the index in `webhook`.
        urls_by_name = {f"webhook-{_hash_url(url)}": url for url in self.webhook}
        webhook_receivers = (
            Receiver(name=name if len(urls_by_name) > 1 else "webhook", url=url)
            for name, url in urls_by_name.items()
        )
        return [
            receiver.model_copy(update={"secret": receiver.secret or self.webhook_secret})
            for receiver in (*self.receivers, *webhook_receivers)
        ]

    @property
    def tokens(self) -> dict[str, SecretStr]:
        """The configured tokens, by role."""
        tokens = {"admin": self.admin_token, "ingest": self.ingest_token, "read": self.read_token}
        return {role: token for role, token in tokens.items() if token}

    def validate_for_serving(self) -> None:
        """Raise `Invalid` if the TLS files are unusable, or a non-loopback `host` has no token."""
        if self.tls_cert:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.tls_cert, self.tls_key)
            except OSError as error:
                raise Invalid(f"cannot use tls_cert and tls_key: {error}") from None
        if not (self.tokens or is_loopback(self.host)):
            raise Invalid(
                f"host {self.host} can be reached from other machines, so it needs tokens: "
                f"set {ENV_PREFIX}ADMIN_TOKEN, and optionally {ENV_PREFIX}INGEST_TOKEN and "
                f"{ENV_PREFIX}READ_TOKEN"
            )

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        names = [receiver.name for receiver in self.all_receivers]
        if len(set(names)) < len(names):
            raise ValueError("receivers: two receivers have the same name")
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key requires tls_cert")
        for name, settings in self.monitors.items():
            try:
                validate_monitor_name(name)
                Settings.parse_mapping(settings or {})
            except Invalid as error:
                raise ValueError(f"monitors.{name}: {error}") from None
        return self


def _hash_url(url: SecretStr) -> str:
    return hashlib.sha256(url.get_secret_value().encode()).hexdigest()[:6]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class _Environment(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX, case_sensitive=True, env_ignore_empty=True
    )


def _read_environment() -> dict[str, Any]:
    """Return the unvalidated values of the `CALIBRANT_*` variables, by lower-case key.

    `Config` is not itself a `BaseSettings`, which merges its sources recursively: a `_FILE`
    variable would then be merged with the file's `{env: NAME}` instead of replacing it.
    """
    keys = ["config", *Config.model_fields.keys() - _FILE_ONLY_KEYS]
    keys += [f"{key}_file" for key in _SECRET_KEYS]
    fields: dict[str, Any] = {key.upper(): (Any, None) for key in keys}
    environment = create_model("Environment", __base__=_Environment, **fields)()
    values = {name.lower(): value for name, value in environment if value is not None}
    for key in _SECRET_KEYS:
        if path := values.pop(f"{key}_file", None):
            if key in values:
                variable = ENV_PREFIX + key.upper()
                raise Invalid(f"set {variable} or {variable}_FILE, not both")
            values[key] = {"file": path}
    return values
