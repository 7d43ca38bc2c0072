"""Tokens, roles and browser sessions on a real server."""

import httpx
import pytest

from tests.support.server import Server

ROLES = ("admin", "ingest", "read")
TOKEN_ENV = {f"CALIBRANT_{role.upper()}_TOKEN": f"{role}-secret" for role in ROLES}
ROW = {"prob": 0.9, "outcome": 1}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("access"), "--access-log", env=TOKEN_ENV) as server:
        server.http.post("/v1/monitors/m/predictions", json=ROW).raise_for_status()
        yield server


@pytest.fixture
def anonymous_client(server):
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        yield client


@pytest.mark.parametrize(
    ("method", "path", "body", "allowed_roles"),
    [
        ("POST", "/v1/monitors/m/predictions", ROW, "admin ingest"),
        ("POST", "/v1/monitors/m/outcomes", {"id": 1, "outcome": 1}, "admin ingest"),
        ("POST", "/v1/monitors/m/flush", None, "admin ingest"),
        ("GET", "/v1/monitors/m/calibration", None, "admin ingest read"),
        ("GET", "/v1/monitors/m", None, "admin read"),
        ("GET", "/v1/monitors", None, "admin read"),
        ("GET", "/metrics", None, "admin read"),
        ("GET", "/", None, "admin read"),
        ("PUT", "/v1/monitors/predictions", {}, "admin"),
        ("PATCH", "/v1/monitors/m", {}, "admin"),
        ("PUT", "/v1/monitors/m/silence", {"for": "1s"}, "admin"),
        ("PUT", "/v1/monitors/m/calibration", {"temperature": 2}, "admin"),
    ],
)
def test_each_role_is_limited_to_its_operations(
    anonymous_client, method, path, body, allowed_roles
):
    def get_status(token):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        return anonymous_client.request(method, path, json=body, headers=headers).status_code

    assert get_status(None) == get_status("admin-secre") == 401
    for role in ROLES:
        assert get_status(f"{role}-secret") in ((200, 201) if role in allowed_roles else (403,))


def test_all_operations_except_probes_require_token(anonymous_client):
    for path, operations in anonymous_client.get("/openapi.json").json()["paths"].items():
        for method in operations:
            reply = anonymous_client.request(method, path.format(name="m"))
            if path in ("/healthz", "/readyz"):
                assert reply.status_code == 200
            else:
                assert reply.json()["status"] == 401
                assert reply.headers["www-authenticate"].startswith("Bearer")


def test_browser_session_is_read_only(server, anonymous_client):
    page = anonymous_client.get(
        "/monitors/m", headers={"accept": "text/html"}, follow_redirects=True
    )
    assert (page.url.path, page.status_code) == ("/login", 200)
    for invalid_token in ("guess", "ingest-secret", ""):
        assert anonymous_client.post("/login", data={"token": invalid_token}).status_code == 403
    assert not anonymous_client.cookies

    cookie = anonymous_client.post("/login", data={"token": "admin-secret"}).headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert anonymous_client.get("/monitors/m").status_code == 200
    assert anonymous_client.delete("/v1/monitors/m").status_code == 401
    assert "secret" not in cookie + server.log


def test_session_with_modified_expiry_is_rejected(anonymous_client):
    session = anonymous_client.post("/login", data={"token": "read-secret"}).cookies[
        "calibrant_session"
    ]
    anonymous_client.cookies.clear()
    assert (
        anonymous_client.get("/", headers={"cookie": f"calibrant_session={session}"}).status_code
        == 200
    )
    assert (
        anonymous_client.get("/", headers={"cookie": f"calibrant_session=9{session}"}).status_code
        == 401
    )


def test_login_body_size_is_limited(anonymous_client):
    assert anonymous_client.post("/login", content=bytes(10_000)).status_code == 413


def test_any_host_header_is_accepted_with_tokens(server):
    assert server.http.get("/v1/monitors", headers={"host": "calibrant.example"}).status_code == 200


def test_port_in_use_gives_one_line_error(server, tmp_path):
    with pytest.raises(RuntimeError, match=r"calibrant: cannot listen .* already in use\n$"):
        Server(tmp_path, port=server.port).start()
