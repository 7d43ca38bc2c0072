"""The `/v1/monitors` routes, except those that post rows, which `middleware.py` handles.

A route function's name is its OpenAPI operation id, and its docstring is the description.
"""

import time
from bisect import bisect_right
from typing import Annotated
from zoneinfo import ZoneInfo

import msgspec
from fastapi import APIRouter, Depends, Path, Query, Request, Response
from pydantic import ValidationError

from calibrant.engine.report import history, queries
from calibrant.errors import Invalid
from calibrant.report import DeviceCalibration, FitReport, Report, RiskCoverage
from calibrant.server import openapi
from calibrant.server.dependencies import EmptyWrite, FitWrite, JsonWrite, Service
from calibrant.server.schemas import AlertList, BlockList, MonitorPage, SegmentList, SilenceRequest
from calibrant.server.uploads import build_upload
from calibrant.settings import convert_validation_error, validate_monitor_name

#: 9999-12-31T23:59:59Z, the last second that RFC 3339 can represent.
MAX_TIMESTAMP = 253_402_300_799


class JsonResponse(Response):
    """Bypasses FastAPI's response validation, which the engine's output does not need."""

    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)


async def _get_monitor_name(
    name: Annotated[str, Path(json_schema_extra=openapi.MONITOR_NAME_SCHEMA)],
) -> str:
    return validate_monitor_name(name)


MonitorName = Annotated[str, Depends(_get_monitor_name)]
FitMethod = Annotated[
    str | None,
    Query(description="temperature, platt, isotonic, scale or map. Default: the one recommended"),
]
Limit = Annotated[int, Query(ge=1, le=10_000)]

router = APIRouter(prefix="/v1/monitors")


@router.get("", response_model=MonitorPage, tags=["Monitors"])
async def list_monitors(
    service: Service, after: str = "", limit: Annotated[int, Query(ge=1, le=1_000)] = 100
) -> JsonResponse:
    """A page of monitor summaries, sorted by name."""
    names = await service.list_monitors()
    start = bisect_right(names, after)
    page = names[start : start + limit]
    next_cursor = page[-1] if start + limit < len(names) else None
    return JsonResponse(MonitorPage(monitors=await service.get_summaries(page), next=next_cursor))


@router.put(
    "/{name}",
    response_model=Report,
    responses={201: {"model": Report, "description": "The monitor is new"}},
    openapi_extra=openapi.SETTINGS_BODY,
    tags=["Monitors"],
)
async def create_monitor(service: Service, name: MonitorName, write: JsonWrite) -> JsonResponse:
    """Replace all settings. A monitor that has data rejects different ones: use PATCH."""
    is_created = await service.configure_monitor(name, write.body, replace=True, key=write.key)
    return JsonResponse(await service.get_report(name), 201 if is_created else 200)


@router.patch(
    "/{name}", response_model=Report, openapi_extra=openapi.SETTINGS_BODY, tags=["Monitors"]
)
async def change_settings(service: Service, name: MonitorName, write: JsonWrite) -> JsonResponse:
    """Change only the settings in the body. Null resets a setting to its default."""
    await service.configure_monitor(name, write.body, replace=False, key=write.key)
    return JsonResponse(await service.get_report(name))


@router.get("/{name}", response_model=Report, tags=["Monitors"])
async def get_report(service: Service, name: MonitorName) -> JsonResponse:
    """Counts, scores and alerts. They reflect every request answered so far."""
    return JsonResponse(await service.get_report(name))


@router.delete("/{name}", status_code=204, tags=["Monitors"])
async def delete_monitor(service: Service, name: MonitorName, write: EmptyWrite) -> Response:
    """Delete the monitor and its data, and resolve its alerts at their receivers."""
    await service.delete_monitor(name, write.key)
    return Response(status_code=204)


@router.post("/{name}/flush", response_model=Report, tags=["Rows"])
async def flush_events(service: Service, name: MonitorName, write: EmptyWrite) -> JsonResponse:
    """Close every open event."""
    await service.flush_monitor(name, write.key)
    return JsonResponse(await service.get_report(name))


@router.get("/{name}/blocks", response_model=BlockList, tags=["History"])
async def list_blocks(service: Service, name: MonitorName, limit: Limit = 1_000) -> JsonResponse:
    """Scores by block over the monitor's lifetime, oldest first."""
    blocks = await service.query_monitor(
        name, lambda monitor: history.build_history(monitor, limit)
    )
    return JsonResponse(BlockList(blocks=blocks))


@router.get("/{name}/segments", response_model=SegmentList, tags=["History"])
async def list_segments(service: Service, name: MonitorName, limit: Limit = 1_000) -> JsonResponse:
    """Segments, worst first. Those that an alert names are listed even past `limit`."""
    segments = await service.query_monitor(
        name, lambda monitor: queries.build_segment_reports(monitor, limit)
    )
    return JsonResponse(SegmentList(segments=segments))


@router.get("/{name}/risk-coverage", response_model=RiskCoverage, tags=["History"])
async def get_risk_coverage(service: Service, name: MonitorName) -> JsonResponse:
    """The risk-coverage curve: the error on recent units as the least certain are rejected."""
    return JsonResponse(await service.query_monitor(name, queries.build_risk_coverage))


@router.get("/{name}/alerts", response_model=AlertList, tags=["Alerts"])
async def list_alerts(service: Service, name: MonitorName) -> JsonResponse:
    """Incidents: those firing, then the resolved ones."""
    return JsonResponse(AlertList(alerts=await service.query_monitor(name, queries.list_alerts)))


@router.put(
    "/{name}/silence", response_model=Report, openapi_extra=openapi.SILENCE_BODY, tags=["Alerts"]
)
async def silence_monitor(service: Service, name: MonitorName, write: JsonWrite) -> JsonResponse:
    """Mute webhooks. An alert that is still firing when the silence ends is sent then."""
    try:
        silence_request = SilenceRequest.model_validate(write.body)
    except ValidationError as error:
        raise convert_validation_error(error) from None
    now = time.time()
    until = now + (silence_request.duration or 0)
    if silence_request.until:
        timezone = await service.query_monitor(
            name, lambda monitor: ZoneInfo(monitor.settings.timezone)
        )
        until = silence_request.until.replace(
            tzinfo=silence_request.until.tzinfo or timezone
        ).timestamp()
    end = min(until, MAX_TIMESTAMP) if until > now else None
    await service.silence_monitor(name, end, write.key)
    return JsonResponse(await service.get_report(name))


@router.delete("/{name}/silence", response_model=Report, tags=["Alerts"])
async def end_silence(service: Service, name: MonitorName, write: EmptyWrite) -> JsonResponse:
    """End the silence now."""
    await service.silence_monitor(name, None, write.key)
    return JsonResponse(await service.get_report(name))


@router.get("/{name}/calibration", response_model=DeviceCalibration, tags=["Calibration"])
async def get_calibration(service: Service, name: MonitorName) -> JsonResponse:
    """The parameters that a device needs to calibrate its own output."""
    return JsonResponse(await service.get_calibration(name))


@router.put(
    "/{name}/calibration",
    response_model=DeviceCalibration,
    openapi_extra=openapi.CALIBRATION_BODY,
    tags=["Calibration"],
)
async def deploy_calibration(service: Service, name: MonitorName, write: JsonWrite) -> JsonResponse:
    """Deploy a calibration. This resolves the old one's alerts and resets the window and alarms."""
    if not write.body:
        raise Invalid('the body must contain a calibration, such as {"temperature": 2.4}')
    await service.deploy_calibration(name, write.body, write.key)
    return await get_calibration(service, name)


@router.post(
    "/{name}/calibration/fit",
    response_model=FitReport,
    openapi_extra=openapi.FIT_BODY,
    tags=["Calibration"],
)
async def fit_calibration(
    request: Request,
    service: Service,
    name: MonitorName,
    write: FitWrite,
    deploy: bool = False,
    method: FitMethod = None,
) -> JsonResponse:
    """Fit on the posted labelled rows, or with no body on recent units."""
    body, scope = await request.body(), request.scope
    upload = build_upload("predictions", body, dict(scope["headers"]), scope["query_string"])
    calibration_set = upload if write.body else None
    return JsonResponse(
        await service.fit_calibration(
            name, calibration_set, deploy=deploy, method=method, key=write.key
        )
    )
