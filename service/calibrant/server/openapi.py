"""Adds to the OpenAPI document what FastAPI cannot infer: raw bodies, row routes and security."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter

from calibrant.engine.calibrate.calibration import Calibration
from calibrant.report import Notice, Receipt
from calibrant.server import problems
from calibrant.server.access import get_required_roles
from calibrant.server.openapi_examples import build_example_responses
from calibrant.server.problems import Problem
from calibrant.server.schemas import SilenceRequest
from calibrant.settings import MAX_CLASSES, MAX_TEXT_BYTES, NAME_PATTERN, Settings

type Schema = dict[str, Any]

_DESCRIPTION = """Send a model's predictions and, when they are known, the outcomes. Read back how
well its confidence holds. The first rows sent to a new name create the monitor.

Errors are RFC 9457 problem documents. A service with no tokens set needs none."""

_ERROR_DESCRIPTIONS = {
    "400": "The request or its compression is malformed",
    "401": "No valid token",
    "403": "The token lacks the role, or the request comes from another site",
    "404": "No such monitor",
    "409": "It conflicts with the data that the monitor holds",
    "413": "The request exceeds a size limit",
    "415": "An unknown Content-Type or Content-Encoding",
    "422": "Invalid input. Nothing was changed",
    "429": "The service is overloaded. Retry after Retry-After",
    "503": "Storage is unavailable. Retry after Retry-After",
}
_WRITE_ONLY_STATUSES = ("400", "409", "413", "415")
_REF_TEMPLATE = "#/components/schemas/{model}"


def _build_ref(model: str) -> Schema:
    return {"$ref": _REF_TEMPLATE.format(model=model)}


def _build_json_content(schema: Schema, **examples: object) -> Schema:
    example_objects = {name: {"value": value} for name, value in examples.items()}
    return {
        "application/json": {
            "schema": schema,
            **({"examples": example_objects} if examples else {}),
        }
    }


def _build_request_body(content: Schema, *, required: bool = True) -> Schema:
    return {"requestBody": {"required": required, "content": content}}


def _build_table_content(row_schema_name: str, csv_example: str, **examples: object) -> Schema:
    binary = {"schema": {"type": "string", "format": "binary"}}
    return {
        **_build_json_content(
            {
                "anyOf": [
                    _build_ref(row_schema_name),
                    {"type": "array", "items": _build_ref(row_schema_name)},
                ]
            },
            **examples,
        ),
        "text/csv": {"schema": {"type": "string"}, "example": csv_example},
        "application/x-ndjson": {"schema": {"type": "string"}},
        "application/vnd.apache.parquet": binary,
        "application/vnd.apache.arrow.stream": binary,
        "application/octet-stream": binary,
    }


def _build_number_schema(description: str, **bounds: float) -> Schema:
    return {"type": "number", "description": description, **bounds}


def _build_per_class_schema(description: str, **bounds: float) -> Schema:
    items = {"type": "number", **bounds}
    sizes = {"minItems": 2, "maxItems": MAX_CLASSES}
    return {"type": "array", "items": items, **sizes, "description": description}


def _build_key_schema(description: str) -> Schema:
    return {"type": ["string", "integer"], "maxLength": MAX_TEXT_BYTES, "description": description}


_SHARED_COLUMNS = {
    "outcome": {
        "type": ["string", "number", "boolean", "null"],
        "description": "A class name or index, a boolean, or a number",
    },
    "ts": {
        "type": ["string", "number"],
        "description": "The time that the prediction is about: a date and time, or a Unix time",
    },
    "id": _build_key_schema("Names the prediction within its source"),
    "source": _build_key_schema("The sensor or device"),
    "event": _build_key_schema("Steps that share a source and an event are pooled"),
    "segment": _build_key_schema("A site, output coordinate or other group with alarms of its own"),
    "end": {"type": "boolean", "description": "True on the last row of an event"},
}

_ROW_SCHEMAS = {
    "Prediction": {
        "type": "object",
        "description": "The columns of one task. Quantiles are `q_0.05`, `q_0.5` and so on, and "
        "classes may be flat, as `prob_0` or `prob_<class name>`. Unknown columns are ignored.",
        "properties": {
            "prob": _build_number_schema("Binary: the positive class", minimum=0, maximum=1),
            "logit": _build_number_schema("Binary: the log odds of the positive class"),
            "probs": _build_per_class_schema("A probability for each class", minimum=0, maximum=1),
            "logits": _build_per_class_schema("A logit for each class"),
            "mean": _build_number_schema("Gaussian: the mean"),
            "std": _build_number_schema("Gaussian: the standard deviation", minimum=0),
            "lower": _build_number_schema("Interval: the lower end, at the monitor's coverage"),
            "upper": _build_number_schema("Interval: the upper end"),
            "point": _build_number_schema("A point forecast"),
            "horizon": _build_key_schema("How far ahead the forecast was made"),
            **_SHARED_COLUMNS,
        },
        "patternProperties": {r"^(q|prob|logit)_": {"type": "number"}},
    },
    "Outcome": {
        "type": "object",
        "description": "Names its prediction by `id`, its event by `event`, or else gives `ts`.",
        "properties": _SHARED_COLUMNS,
    },
}

_PREDICTIONS_CONTENT = _build_table_content(
    "Prediction",
    "id,prob,outcome\na1,0.93,1\na2,0.2,0\n",
    binary=[{"id": "a1", "prob": 0.93, "outcome": True}, {"id": "a2", "prob": 0.2}],
    event=[
        {"source": "s17", "event": 4, "logit": -0.4},
        {"source": "s17", "event": 4, "logit": 2.1, "end": True},
    ],
    classes={"probs": [0.7, 0.2, 0.1], "outcome": 0},
    gaussian={"ts": "2026-03-01T12:00:00Z", "mean": 61.5, "std": 4.2, "outcome": 58.9},
    quantiles={"q_0.05": 12, "q_0.5": 30, "q_0.95": 71, "horizon": 24},
)
_OUTCOMES_CONTENT = _build_table_content(
    "Outcome",
    "id,outcome\na2,0\n",
    by_id={"id": "a2", "outcome": False},
    by_event={"source": "s17", "event": 4, "outcome": 1},
    by_time={"ts": "2026-03-01T12:00:00Z", "outcome": 58.9},
)

MONITOR_NAME_SCHEMA: Schema = {"pattern": NAME_PATTERN, "examples": ["falls"]}
SETTINGS_BODY = _build_request_body(
    _build_json_content(
        _build_ref("Settings"),
        classifier={"classes": ["ok", "fall"], "temperature": 1.9, "events": {"pooling": "max"}},
        forecaster={"coverage": 0.9, "window": {"blocks": 24, "every": "1h"}},
    ),
    required=False,
)
SILENCE_BODY = _build_request_body(
    _build_json_content(
        _build_ref("SilenceRequest"),
        duration={"for": "2h"},
        until={"until": "2030-01-01T08:00:00Z"},
    )
)
CALIBRATION_BODY = _build_request_body(
    _build_json_content(
        _build_ref("Calibration"), temperature={"temperature": 2.4}, scale={"scale": 1.6}
    )
)


def _build_flag_parameter(name: str, description: str) -> Schema:
    schema = {"type": "boolean", "default": False}
    return {"name": name, "in": "query", "description": description, "schema": schema}


_SKIP_INVALID = _build_flag_parameter(
    "skip_invalid", "Skip invalid rows instead of failing the request"
)
FIT_BODY = {
    **_build_request_body(_PREDICTIONS_CONTENT, required=False),
    "parameters": [_SKIP_INVALID],
}


def _build_ingest_path(kind: str, content: Schema, *flags: Schema) -> Schema:
    idempotency_key = {
        "name": "Idempotency-Key",
        "in": "header",
        "description": "A request repeated under the same key applies nothing twice",
        "schema": {"type": "string", "minLength": 1, "maxLength": MAX_TEXT_BYTES},
    }
    name = {
        "name": "name",
        "in": "path",
        "required": True,
        "schema": {"type": "string", **MONITOR_NAME_SCHEMA},
    }
    response = {
        "description": "The rows are durable",
        "content": _build_json_content(_build_ref("Receipt")),
    }
    operation = {
        "operationId": f"post_{kind}",
        "summary": f"Post {kind.capitalize()}",
        "description": "One row, a list of rows or a table, which may be compressed. Send an xlsx "
        "workbook or an archive as `application/octet-stream`. One invalid row fails the whole "
        "request.",
        "tags": ["Rows"],
        "parameters": [name, *flags, idempotency_key],
        **_build_request_body(content),
        "responses": {"200": response},
    }
    return {f"/v1/monitors/{{name}}/{kind}": {"post": operation}}


def build_document(api: FastAPI, *, has_tokens: bool) -> Schema:
    """Return FastAPI's generated document, plus the row routes, errors, webhook and examples."""
    document = get_openapi(
        title=api.title, version=api.version, description=_DESCRIPTION, routes=api.routes
    )
    answer = _build_flag_parameter(
        "answer", "Reply with each row's calibrated output and conformal set or bounds"
    )
    document["paths"] = {
        **_build_ingest_path("predictions", _PREDICTIONS_CONTENT, answer, _SKIP_INVALID),
        **_build_ingest_path("outcomes", _OUTCOMES_CONTENT, _SKIP_INVALID),
        **document["paths"],
    }
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            _add_security_and_errors(method.upper(), path, operation, has_tokens)
    webhook_responses = {
        "2XX": {"description": "Delivered. After any other status the message is retried"}
    }
    notice = {
        "summary": "An alert fired, changed or resolved",
        **_build_request_body(_build_json_content(_build_ref("Notice"))),
    }
    document["webhooks"] = {"alert": {"post": {**notice, "responses": webhook_responses}}}

    schemas = document["components"]["schemas"]
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    _, definitions = TypeAdapter.json_schemas(
        [
            (model, "validation", TypeAdapter(model))
            for model in (Settings, Calibration, SilenceRequest, Receipt, Notice, Problem)
        ],
        ref_template=_REF_TEMPLATE,
    )
    extra_schemas = definitions["$defs"]
    # The response of GET ../calibration is a valid body for PUT ../calibration.
    response_schema, request_schema = schemas["DeviceCalibration"], extra_schemas["Calibration"]
    request_schema["properties"] = {**response_schema["properties"], **request_schema["properties"]}
    request_schema["minProperties"] = 1
    # Schema names are public, and that of the class `PoolingHead` is `Head`.
    extra_schemas["Head"] = extra_schemas.pop("PoolingHead") | {"title": "Head"}
    request_schema["properties"]["pooling"]["anyOf"][0] = _build_ref("Head")
    document["components"] = {
        "schemas": dict(sorted({**extra_schemas, **_ROW_SCHEMAS, **schemas}.items())),
        "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
    }
    for name, example in build_example_responses().items():
        document["components"]["schemas"][name]["examples"] = [example]
    return document


def _add_security_and_errors(method: str, path: str, operation: Schema, has_tokens: bool) -> None:
    statuses = ["403", "503"]
    if roles := get_required_roles(method, path):
        operation["security"] = [{"token": []}] if has_tokens else []
        operation["description"] += f"\n\nToken: {' or '.join(roles)}."
        statuses = [
            status
            for status in _ERROR_DESCRIPTIONS
            if method != "GET" or status not in _WRITE_ONLY_STATUSES
        ]
    content = {problems.MEDIA_TYPE: {"schema": _build_ref("Problem")}}
    for status in statuses:
        operation["responses"][status] = {
            "description": _ERROR_DESCRIPTIONS[status],
            "content": content,
        }
