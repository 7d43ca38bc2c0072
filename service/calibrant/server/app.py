"""Builds the FastAPI application, which serves every route except those that post rows."""

from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.routing import Match

from calibrant.errors import Invalid, NotFound, Refusal
from calibrant.runtime.service import MonitorService
from calibrant.server import checkpoints, monitors, openapi, operations, pages, problems
from calibrant.server.access import AccessControl
from calibrant.server.problems import HttpRefusal
from calibrant.server.telemetry import HTTP_METHODS, Telemetry


def create_api(service: MonitorService, access: AccessControl, telemetry: Telemetry) -> FastAPI:
    api = FastAPIOffline(
        title="calibrant",
        version=version("calibrant"),
        redoc_url=None,
        static_url="/docs/static",
        # Swagger UI would otherwise send the document's URL to a public validator.
        swagger_ui_parameters={"validatorUrl": None},
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    api.state.service, api.state.access, api.state.telemetry = service, access, telemetry
    for router in (monitors.router, checkpoints.router, operations.router, pages.router):
        api.include_router(router)
    api.mount("/static", pages.static_files)
    for error_type in (Refusal, HTTPException, RequestValidationError, Exception):
        api.add_exception_handler(error_type, _handle_exception)
    build_document = partial(openapi.build_document, api, has_tokens=access.has_tokens)
    api.openapi = cache(build_document)  # type: ignore[method-assign]
    return api


async def _handle_exception(request: Request, error: Exception) -> Response:
    refusal: Refusal
    match error:
        case Refusal():
            refusal = error
        case RequestValidationError():
            first_error = error.errors()[0]
            refusal = Invalid(f"{first_error['loc'][-1]}: {first_error['msg']}")
        case HTTPException(status_code=404):
            refusal = NotFound("no route matches this path; /docs lists the API")
        case HTTPException(status_code=405):
            allowed_methods = ", ".join(_get_allowed_methods(request))
            refusal = HttpRefusal(
                405, f"the method must be one of {allowed_methods}", {"allow": allowed_methods}
            )
        case HTTPException():
            refusal = HttpRefusal(error.status_code, error.detail)
        case _:
            refusal = problems.INTERNAL_ERROR
    return problems.build_problem_response(refusal)


def _get_allowed_methods(request: Request) -> list[str]:
    """Starlette's own `Allow` header lists only the methods of the first matching route."""

    def is_allowed(method: str) -> bool:
        scope = {**request.scope, "method": "GET" if method == "HEAD" else method}
        return any(route.matches(scope)[0] is Match.FULL for route in request.app.routes)

    return list(filter(is_allowed, HTTP_METHODS)) or ["GET", "HEAD"]
