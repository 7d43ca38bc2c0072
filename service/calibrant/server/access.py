"""Authentication and authorization: bearer tokens, session cookies and the loopback-only mode."""

import hmac
import re
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

from starlette.requests import cookie_parser
from starlette.types import Scope

from calibrant.server.config import Config, is_loopback
from calibrant.server.problems import HttpRefusal
from calibrant.server.throttle import FailureThrottle

type Role = Literal["admin", "ingest", "read"]
type Headers = Mapping[bytes, bytes]

SESSION_COOKIE = "calibrant_session"
SESSION_LIFETIME_SECONDS = 7 * 86_400

INGEST_ROLES: tuple[Role, ...] = ("ingest", "admin")
READ_ROLES: tuple[Role, ...] = ("read", "admin")

_SAFE_METHODS = ("GET", "HEAD")
_PROXY_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-real-ip")
_PUBLIC_PATH = re.compile(r"/(healthz|readyz|login|docs|openapi\.json|(static|docs)/.*)")
_MONITOR_SUBPATH = re.compile(r"/v1/monitors/[^/]+/(.+)")


def get_required_roles(method: str, path: str) -> tuple[Role, ...]:
    """Return the roles of which a request needs any one. A public `path` has none."""
    if _PUBLIC_PATH.fullmatch(path):
        return ()
    subpath = match[1] if (match := _MONITOR_SUBPATH.fullmatch(path)) else None
    if subpath in ("checkpoints", "keys/lookup"):
        return INGEST_ROLES
    if method in _SAFE_METHODS:
        # Devices that send rows also fetch the calibration that they apply.
        return ("ingest", *READ_ROLES) if subpath == "calibration" else READ_ROLES
    return INGEST_ROLES if subpath in ("predictions", "outcomes", "flush") else ("admin",)


class InvalidCredentials(HttpRefusal):
    """A token or session cookie was sent and is wrong. Pass this to `throttle_failure`."""


class AccessControl:
    """Authorizes requests by token or, if no token is configured, by their loopback origin."""

    def __init__(self, config: Config) -> None:
        self._tokens = {
            role: token.get_secret_value().encode() for role, token in config.tokens.items()
        }
        self._throttle = FailureThrottle()

    @property
    def has_tokens(self) -> bool:
        return bool(self._tokens)

    def authorize_request(
        self, method: str, headers: Headers, required_roles: tuple[Role, ...]
    ) -> None:
        """Raise an `HttpRefusal` with status 401 or 403 unless the request is allowed."""
        if not self._tokens:
            _validate_local_request(method, headers)
            return
        if not required_roles:
            return
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        token_roles = self._get_token_roles(token.strip()) if scheme.lower() == b"bearer" else []
        if any(role in token_roles for role in required_roles):
            return
        if token_roles:
            raise HttpRefusal(403, f"this request requires the {' or '.join(required_roles)} token")
        cookies = cookie_parser(headers.get(b"cookie", b"").decode("latin-1"))
        session = cookies.get(SESSION_COOKIE, "") if method in _SAFE_METHODS else ""
        if not self._is_valid_session(session):
            # A cookie is signed with a token, so it can test a guess too.
            raise (InvalidCredentials if scheme or session else HttpRefusal)(
                401,
                f"send the {' or '.join(required_roles)} token, "
                "as in 'Authorization: Bearer TOKEN'",
                {"www-authenticate": 'Bearer realm="calibrant"'},
            )

    async def throttle_failure(self, refusal: HttpRefusal, scope: Scope) -> HttpRefusal:
        """Count a failed attempt. Return `refusal`, or a delayed 429 if too many have failed."""
        client_address, _ = scope.get("client") or ("an unknown address", 0)
        return await self._throttle.record_failure(refusal, client_address)

    def create_session(self, token: bytes) -> str | None:
        """Return the value of a read-only session cookie, or None if `token` has no read role.

        The cookie is signed with `token`, so every replica accepts it, and replacing the token
        revokes it.
        """
        if not any(role in READ_ROLES for role in self._get_token_roles(token)):
            return None
        return _sign_session(token, str(int(time.time()) + SESSION_LIFETIME_SECONDS))

    def _get_token_roles(self, token: bytes) -> list[str]:
        return [
            role for role, expected in self._tokens.items() if hmac.compare_digest(token, expected)
        ]

    def _is_valid_session(self, session: str) -> bool:
        expiry = session.partition(".")[0]
        has_valid_signature = any(
            hmac.compare_digest(session.encode(), _sign_session(token, expiry).encode())
            for role, token in self._tokens.items()
            if role in READ_ROLES
        )
        return has_valid_signature and int(expiry) > time.time()


def _sign_session(token: bytes, expiry: str) -> str:
    """Return `<expiry>.<HMAC-SHA256>`, where `expiry` is in Unix seconds."""
    return f"{expiry}.{hmac.digest(token, f'session until {expiry}'.encode(), 'sha256').hex()}"


def _validate_local_request(method: str, headers: Headers) -> None:
    """Reject other machines' requests: by proxy, DNS rebinding or cross-site request forgery."""
    if not headers.keys().isdisjoint(_PROXY_HEADERS):
        raise HttpRefusal(403, "a request through a proxy needs tokens: set CALIBRANT_ADMIN_TOKEN")
    host = headers.get(b"host", b"localhost")
    if not _is_loopback_host_header(host):
        raise HttpRefusal(403, "with no tokens set, the Host header must be a loopback address")
    if method in _SAFE_METHODS:
        return
    origin = headers.get(b"origin")
    is_cross_origin = origin is not None and origin.partition(b"://")[2] != host
    if is_cross_origin or headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site"):
        raise HttpRefusal(403, "with no tokens set, a cross-origin request must be GET or HEAD")


@lru_cache(maxsize=16)
def _is_loopback_host_header(host: bytes) -> bool:
    return is_loopback(re.sub(r":\d+$", "", host.decode("latin-1")).strip("[]"))
