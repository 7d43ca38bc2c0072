"""The dashboard's routes and static files."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

from calibrant.dashboard import render_monitor_page, render_overview_page, render_unavailable_page
from calibrant.engine.report import queries
from calibrant.errors import Busy, Refusal, Unavailable
from calibrant.report import MonitorDetails
from calibrant.runtime.service import MonitorService
from calibrant.server.dependencies import Service

static_files = StaticFiles(packages=[("calibrant.dashboard", "static"), ("plotly", "package_data")])

# Scripts load only from this origin. Plotly writes inline styles, so those are allowed.
RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
}


router = APIRouter(include_in_schema=False)


@router.get("/")
async def get_overview_page(
    request: Request,
    service: Service,
    state: str = "",
    search: str = "",
    page: Annotated[int, Query(ge=1)] = 1,
) -> HTMLResponse:
    html = await run_in_threadpool(
        render_overview_page,
        await service.get_summaries(),
        url=_get_public_url(request),
        state=state,
        search=search,
        page=page,
    )
    return HTMLResponse(html, headers=RESPONSE_HEADERS)


@router.get("/monitors/{name}")
async def get_monitor_page(request: Request, service: Service, name: str) -> HTMLResponse:
    try:
        details = await _read_details(service, name)
    except Refusal as refusal:
        retry_header = {"Retry-After": "1"} if isinstance(refusal, Busy | Unavailable) else {}
        page = render_unavailable_page(str(refusal))
        return HTMLResponse(page, refusal.status, RESPONSE_HEADERS | retry_header)
    html = await run_in_threadpool(render_monitor_page, details, url=_get_public_url(request))
    return HTMLResponse(html, headers=RESPONSE_HEADERS)


async def _read_details(service: MonitorService, name: str) -> MonitorDetails:
    """A monitor in the error state has a report, but its other queries fail."""
    report = await service.get_report(name)
    if report["state"] == "error":
        return MonitorDetails(report, trend=[], segments=[], alerts=[], risk=None)
    return await service.query_monitor(name, queries.build_details)


def _get_public_url(request: Request) -> str:
    """Return the base URL for the pages' example commands.

    They carry a token, so the scheme must be https behind a TLS-terminating proxy.
    """
    is_https = request.headers.get("x-forwarded-proto") == "https"
    return str(request.base_url.replace(scheme="https") if is_https else request.base_url)
