"""What FastAPI injects into the routes: the service, and a write's body and idempotency key."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, NamedTuple

import msgspec
from fastapi import Depends, Header, Request

from calibrant import formats
from calibrant.errors import Invalid
from calibrant.runtime.idempotency import RequestKey, compute_digest
from calibrant.runtime.service import MonitorService
from calibrant.settings import MAX_TEXT_BYTES

#: A body that may decompress to more than this is decoded off the event loop.
_MAX_INLINE_BYTES = 64 * 1024


class Write[T](NamedTuple):
    body: T
    key: RequestKey | None


async def _get_service(request: Request) -> MonitorService:
    service: MonitorService = request.app.state.service
    return service


Service = Annotated[MonitorService, Depends(_get_service)]
_IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        description="A request repeated under the same key applies nothing twice",
        min_length=1,
        max_length=MAX_TEXT_BYTES,
    ),
]


def _make_write_reader[T](parse_body: Callable[[bytes], T]) -> Callable[..., Awaitable[Write[T]]]:
    """Return a dependency that passes the decompressed body to `parse_body`."""

    async def read_write(
        request: Request, service: Service, key: _IdempotencyKey = None
    ) -> Write[T]:
        raw_body, encoding = await request.body(), request.headers.get("content-encoding")
        options = sorted(request.query_params.multi_items())
        operation = f"{request.method} {request.scope['route'].path} {options}"

        def decode_write() -> Write[T]:
            body = formats.decompress_body(raw_body, encoding) if raw_body else b""
            request_key = RequestKey(key, compute_digest(operation, body)) if key else None
            return Write(parse_body(body), request_key)

        if formats.estimate_decompressed_size(raw_body, None) > _MAX_INLINE_BYTES:
            return await service.run_decoding(decode_write)
        return decode_write()

    return read_write


def _parse_json_object(body: bytes) -> dict[str, Any]:
    """Parse `body` regardless of `Content-Type`, so that a plain `curl -d` works."""
    try:
        return msgspec.json.decode(body or b"{}", type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise Invalid(f"the body must be a JSON object: {error}") from None


def _has_rows(body: bytes) -> bool:
    return body.strip() not in (b"", b"{}")


JsonWrite = Annotated[Write[dict[str, Any]], Depends(_make_write_reader(_parse_json_object))]
#: Its `body` is whether rows were posted. The fit decodes them when it starts.
FitWrite = Annotated[Write[bool], Depends(_make_write_reader(_has_rows))]
EmptyWrite = Annotated[Write[None], Depends(_make_write_reader(lambda _: None))]
