import asyncio

import httpx
import pytest

from calibrant.server import throttle
from calibrant.server.access import AccessControl
from calibrant.server.config import Config
from calibrant.server.middleware import RequestMiddleware
from calibrant.server.telemetry import Telemetry

PATH = "/v1/monitors/m/predictions"


class BlockingService:
    """Records the bodies of uploads, and blocks each `ingest` until `unblocked` is set."""

    def __init__(self):
        self.bodies = []
        self.unblocked = asyncio.Event()

    async def ingest_upload(self, name, upload):
        self.bodies.append(upload.body)
        await self.unblocked.wait()
        if upload.body == b"crash":
            raise RuntimeError("a private detail")
        return {"accepted": 1}


def create_middleware_and_client(service, **config):
    middleware = RequestMiddleware(None, service, AccessControl(Config(**config)), Telemetry([]))
    transport = httpx.ASGITransport(middleware)
    return middleware, httpx.AsyncClient(transport=transport, base_url="http://localhost")


async def run_pending_tasks():
    for _ in range(50):
        await asyncio.sleep(0)


def test_ingest_waits_for_startup():
    async def run_scenario():
        service = BlockingService()
        service.unblocked.set()
        middleware, client = create_middleware_and_client(service)
        post = asyncio.create_task(client.post(PATH, content=b"[]"))
        await run_pending_tasks()
        assert service.bodies == []
        middleware.startup_finished.set()
        assert (await post).status_code == 200

    asyncio.run(run_scenario())


def test_busy_monitor_does_not_take_the_body_budget_of_another():
    async def run_scenario():
        service, large_body, small_body = BlockingService(), bytes(8 * 2**20), bytes(600_000)
        middleware, client = create_middleware_and_client(service)
        middleware.startup_finished.set()
        posts = [asyncio.create_task(client.post(PATH, content=large_body)) for _ in range(40)]
        await run_pending_tasks()
        other_post = client.post("/v1/monitors/other/predictions", content=small_body)
        posts.append(asyncio.create_task(other_post))
        await run_pending_tasks()
        assert list(map(len, service.bodies)) == [len(large_body)] * 8 + [len(small_body)]
        service.unblocked.set()
        assert {response.status_code for response in await asyncio.gather(*posts)} == {200}

    asyncio.run(run_scenario())


@pytest.mark.parametrize(
    "guess",
    [
        {"authorization": "Bearer guess"},
        {"authorization": "Basic guess"},
        {"cookie": "calibrant_session=9999999999.guess"},
    ],
    ids=repr,
)
def test_failed_attempts_are_limited_and_a_valid_token_is_not(monkeypatch, caplog, guess):
    now = 0.0
    monkeypatch.setattr(throttle, "monotonic", lambda: now)
    monkeypatch.setattr(throttle, "DELAY_SECONDS", 3600)
    monkeypatch.setattr(throttle, "MAX_DELAYED_RESPONSES", 2)

    async def run_scenario():
        nonlocal now
        service = BlockingService()
        service.unblocked.set()
        middleware, client = create_middleware_and_client(service, ingest_token="valid")
        middleware.startup_finished.set()

        async def get_status(headers):
            return (await client.get("/v1/monitors", headers=headers)).status_code

        for _ in range(throttle.MAX_FAILURE_BURST):
            assert [await get_status({}), await get_status(guess)] == [401, 401]
        delayed_guesses = [asyncio.create_task(get_status(guess)) for _ in range(2)]
        await run_pending_tasks()
        refusal = await client.get("/v1/monitors", headers=guess)
        assert refusal.status_code == 429
        assert (refusal.headers["retry-after"], refusal.headers["connection"]) == ("3", "close")
        page = await client.get("/", headers=guess | {"accept": "text/html"})
        assert (page.headers["location"], page.headers["connection"]) == ("login", "close")

        valid = {"authorization": "Bearer valid"}
        assert (await client.post(PATH, headers=valid)).status_code == 200
        assert [await get_status(valid), await get_status({})] == [403, 401]
        assert not any(task.done() for task in delayed_guesses)
        now += 3
        assert [await get_status(guess), await get_status(guess)] == [401, 429]

    asyncio.run(run_scenario())
    assert caplog.messages == ["Too many attempts with invalid tokens, the last from 127.0.0.1"]


@pytest.mark.parametrize("header", ["Forwarded", "X-Forwarded-For", "X-Real-IP"])
@pytest.mark.parametrize(("config", "status"), [({}, 403), ({"admin_token": "valid"}, 200)])
def test_request_through_a_proxy_needs_tokens(header, config, status):
    async def run_scenario():
        service = BlockingService()
        middleware, client = create_middleware_and_client(service, **config)
        middleware.startup_finished.set()
        service.unblocked.set()
        return await client.post(PATH, headers={header: "a", "authorization": "Bearer valid"})

    assert asyncio.run(run_scenario()).status_code == status


def test_unexpected_error_returns_500_and_only_logs_its_cause(caplog):
    async def run_scenario():
        service = BlockingService()
        middleware, client = create_middleware_and_client(service)
        middleware.startup_finished.set()
        service.unblocked.set()
        return await client.post(PATH, content=b"crash")

    response = asyncio.run(run_scenario())
    assert response.json()["status"] == response.status_code == 500
    assert "private" not in response.text
    assert "private" in caplog.text
