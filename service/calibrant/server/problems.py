"""Errors as RFC 9457 problem documents."""

from http import HTTPStatus
from typing import NotRequired, TypedDict

import msgspec
from starlette.responses import Response

from calibrant.errors import Refusal

MEDIA_TYPE = "application/problem+json"


class Problem(TypedDict):
    """Why a request was refused. `row` counts data rows from 0."""

    type: str
    title: str
    status: int
    detail: str
    row: NotRequired[int]
    column: NotRequired[str]


class HttpRefusal(Refusal):
    """A refusal at the HTTP level, with its own status code and response headers."""

    def __init__(self, status: int, detail: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.headers = headers or {}


INTERNAL_ERROR = HttpRefusal(500, "internal error; see the server log")


def build_problem_response(refusal: Refusal) -> Response:
    # RFC 9457: with the type about:blank, the title is the status code's reason phrase.
    problem = Problem(
        type="about:blank",
        title=HTTPStatus(refusal.status).phrase,
        status=refusal.status,
        detail=_replace_surrogates(str(refusal)),
    )
    if refusal.row is not None:
        problem["row"] = int(refusal.row)
    if refusal.column is not None:
        problem["column"] = _replace_surrogates(refusal.column)
    headers = refusal.headers if isinstance(refusal, HttpRefusal) else {}
    if refusal.status in (429, 503, 507):
        headers = {"retry-after": "1", **headers}
    return Response(msgspec.json.encode(problem), refusal.status, headers, MEDIA_TYPE)


def _replace_surrogates(text: str) -> str:
    """A refusal may quote user text with lone surrogates, which UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()
