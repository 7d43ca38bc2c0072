"""Operational routes: health probes, metrics and sign-in."""

from urllib.parse import parse_qs

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse
from prometheus_client import generate_latest

from calibrant.dashboard import render_sign_in_page
from calibrant.errors import Unavailable
from calibrant.server import metrics, pages
from calibrant.server.access import SESSION_COOKIE, SESSION_LIFETIME_SECONDS
from calibrant.server.dependencies import Service
from calibrant.server.monitors import JsonResponse
from calibrant.server.problems import HttpRefusal
from calibrant.server.schemas import Status

_WRONG_TOKEN = HttpRefusal(403, "That is neither the read token nor the admin token.")
#: After a crash, a scrape omits the monitors that take longer than this to load.
_LOAD_TIMEOUT_SECONDS = 1.0

router = APIRouter(tags=["Operations"])


@router.get("/healthz", response_model=Status)
async def check_health() -> JsonResponse:
    """Liveness probe: 200 while the process is running."""
    return JsonResponse(Status(status="ok"))


@router.get("/readyz", response_model=Status)
async def check_readiness(service: Service) -> JsonResponse:
    """Readiness probe: 503 during startup, or while storage is not writable."""
    if service.readiness_error:
        raise Unavailable(service.readiness_error)
    return JsonResponse(Status(status="ready"))


@router.get("/metrics", response_class=PlainTextResponse)
async def get_metrics(request: Request, service: Service) -> Response:
    """Prometheus metrics of every monitor and of the service."""
    summaries = await service.get_summaries(load_timeout=_LOAD_TIMEOUT_SECONDS)
    monitor_metrics = await run_in_threadpool(metrics.render_metrics, summaries)
    service_metrics = generate_latest(request.app.state.telemetry.registry)
    return Response(monitor_metrics + service_metrics, media_type=metrics.CONTENT_TYPE)


@router.get("/login", include_in_schema=False)
async def get_sign_in_page(request: Request) -> Response:
    if not request.app.state.access.has_tokens:
        return RedirectResponse("./", 303)
    return HTMLResponse(render_sign_in_page(None), headers=pages.RESPONSE_HEADERS)


@router.post("/login", include_in_schema=False)
async def sign_in(request: Request) -> Response:
    form = parse_qs((await request.body()).decode("latin-1"))
    token = form.get("token", [""])[0].strip().encode()
    session = request.app.state.access.create_session(token)
    if session is None:
        refusal = await request.app.state.access.throttle_failure(_WRONG_TOKEN, request.scope)
        page = render_sign_in_page(_WRONG_TOKEN.detail)
        return HTMLResponse(page, refusal.status, pages.RESPONSE_HEADERS | refusal.headers)
    response = RedirectResponse("./", 303)
    is_https = "https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto"))
    response.set_cookie(
        SESSION_COOKIE, session, SESSION_LIFETIME_SECONDS, secure=is_https, httponly=True
    )
    return response
