"""The outermost ASGI layer: authorization, body limits, error responses and request metrics.

It handles posts of rows itself, because FastAPI's routing and validation cost several times as
much as ingesting one row. It forwards all other requests to the FastAPI application.
"""

import asyncio
import logging
import re
from time import perf_counter
from typing import cast

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from calibrant.errors import Refusal, Unavailable
from calibrant.formats.header import RowKind
from calibrant.formats.limits import MAX_BODY_BYTES
from calibrant.runtime.service import MonitorService
from calibrant.server import problems
from calibrant.server.access import (
    INGEST_ROLES,
    AccessControl,
    Headers,
    InvalidCredentials,
    get_required_roles,
)
from calibrant.server.body_budget import BodyBudget
from calibrant.server.body_reader import BodyReader
from calibrant.server.problems import HttpRefusal
from calibrant.server.protocol import REJECTED_STATUS_KEY
from calibrant.server.telemetry import Telemetry
from calibrant.server.uploads import build_upload

log = logging.getLogger(__name__)

#: The body size limit on paths that require no token.
MAX_PUBLIC_BODY_BYTES = 4096

_PROBE_PATHS = ("/healthz", "/readyz")
_MONITOR_PATH = re.compile(r"/v1/monitors/([^/]+)")
_INGEST_PATH = re.compile(r"/v1/monitors/([^/]+)/(predictions|outcomes)")
_JSON_HEADER = (b"content-type", b"application/json")
_NO_SNIFF_HEADER = (b"x-content-type-options", b"nosniff")
#: nginx's status for a request that got no response because the client disconnected.
_CLIENT_CLOSED_REQUEST = 499


class RequestMiddleware:
    """Until `startup_finished` is set, all requests except the health probes wait."""

    def __init__(
        self, api: ASGIApp, service: MonitorService, access: AccessControl, telemetry: Telemetry
    ) -> None:
        self.startup_finished = asyncio.Event()
        self._rejection_detail: str | None = None
        self._api = api
        self._service = service
        self._access = access
        self._telemetry = telemetry
        self._body_reader = BodyReader(BodyBudget())

    def reject_requests(self, detail: str) -> None:
        """Respond to waiting and later requests with 503, because startup will not finish."""
        self._rejection_detail = detail
        self.startup_finished.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = perf_counter()
        method, path, headers = scope["method"], scope["path"], dict(scope["headers"])
        ingest_match = _INGEST_PATH.fullmatch(path)
        monitor_match = ingest_match or _MONITOR_PATH.match(path)
        monitor_name, body = monitor_match[1] if monitor_match else "", b""
        try:
            required_roles = INGEST_ROLES if ingest_match else get_required_roles(method, path)
            self._access.authorize_request(method, headers, required_roles)
            content_length = int(headers.get(b"content-length", 0))
            max_size = MAX_BODY_BYTES if required_roles else MAX_PUBLIC_BODY_BYTES
            body = await self._body_reader.read_body(
                receive, monitor_name, content_length, max_size
            )
            if not self.startup_finished.is_set() and path not in _PROBE_PATHS:
                await self.startup_finished.wait()
            if self._rejection_detail:
                raise Unavailable(self._rejection_detail)
            if ingest_match:
                status = await self._ingest_rows(
                    monitor_name, cast(RowKind, ingest_match[2]), scope, headers, body, send
                )
            else:
                status = await self._forward_request(scope, body, receive, send)
        except ClientDisconnect:
            status = scope.get("state", {}).get(REJECTED_STATUS_KEY, _CLIENT_CLOSED_REQUEST)
        except Exception as error:
            response = await self._build_error_response(error, scope, headers)
            status = response.status_code
            await response(scope, receive, send)
        finally:
            self._body_reader.release_body(monitor_name, body)
        route = (
            "/v1/monitors/{name}/" + ingest_match[2] if ingest_match else _get_route_template(scope)
        )
        self._telemetry.record_request(method, route, status, perf_counter() - start_time)

    async def _ingest_rows(
        self, name: str, kind: RowKind, scope: Scope, headers: Headers, body: bytes, send: Send
    ) -> int:
        """Ingest `body` into the monitor `name`, send the receipt, and return the status."""
        if scope["method"] != "POST":
            raise HttpRefusal(405, "the method must be POST", {"allow": "POST"})
        upload = build_upload(kind, body, headers, scope["query_string"])
        receipt = await self._service.ingest_upload(name, upload)
        response_body = msgspec.json.encode(receipt)
        length_header = (b"content-length", b"%d" % len(response_body))
        await send(
            {"type": "http.response.start", "status": 200, "headers": (_JSON_HEADER, length_header)}
        )
        await send({"type": "http.response.body", "body": response_body})
        return 200

    async def _forward_request(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> int:
        """Run the FastAPI application on a request whose `body` is read, and return the status."""
        status = _CLIENT_CLOSED_REQUEST
        pending_messages = [{"type": "http.request", "body": body}]

        async def receive_buffered() -> Message:
            return pending_messages.pop() if pending_messages else await receive()

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], _NO_SNIFF_HEADER]
            await send(message)

        # FastAPI has no HEAD routes. The scope is copied so that uvicorn still sees HEAD, and omits
        # the response body.
        api_scope = {**scope, "method": "GET"} if scope["method"] == "HEAD" else scope
        try:
            await self._api(api_scope, receive_buffered, send_with_headers)
        except Exception:
            # If no response has started, the caller can still send an error response.
            if status == _CLIENT_CLOSED_REQUEST:
                raise
            log.exception("Failed to handle %s %r", scope["method"], scope["path"])
        scope["route"] = api_scope.get("route")
        return status

    async def _build_error_response(
        self, error: Exception, scope: Scope, headers: Headers
    ) -> Response:
        if not isinstance(error, Refusal):
            log.error("Failed to handle %s %r", scope["method"], scope["path"], exc_info=error)
            return problems.build_problem_response(problems.INTERNAL_ERROR)
        refusal = error
        if isinstance(error, InvalidCredentials):
            refusal = await self._access.throttle_failure(error, scope)
        accepts_html = b"text/html" in headers.get(b"accept", b"")
        if error.status == 401 and scope["method"] in ("GET", "HEAD") and accepts_html:
            # The URL is relative, so it works behind a proxy that adds a path prefix.
            url = "../" * (scope["path"].count("/") - 1) + "login"
            response: Response = RedirectResponse(url, 303)
        else:
            response = problems.build_problem_response(refusal)
        # A throttled guess must cost a connection. And after `Expect: 100-continue`, a refused
        # client may not send its body, whose length would then consume the next request.
        if refusal is not error or b"expect" in headers:
            response.headers["connection"] = "close"
        return response


def _get_route_template(scope: Scope) -> str:
    """Probes and scrapes keep their route even if they are refused before routing."""
    if scope["path"] in (*_PROBE_PATHS, "/metrics"):
        return str(scope["path"])
    return str(getattr(scope.get("route"), "path", "other"))
