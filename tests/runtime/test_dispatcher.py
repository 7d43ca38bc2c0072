import asyncio
import json
from contextlib import AsyncExitStack

from calibrant.errors import Unavailable
from calibrant.notify.receiver import Receiver as ReceiverConfig
from calibrant.runtime import dispatcher as dispatcher_module
from calibrant.runtime.dispatcher import Dispatcher
from calibrant.runtime.service import MonitorService, Upload
from calibrant.store import StoreLocation
from tests.support.nats import NatsCluster
from tests.support.overconfident import draw_overconfident_rows
from tests.support.receiver import HANG, Receiver
from tests.support.service import wait_until

OVERCONFIDENT_UPLOAD = Upload(json.dumps(draw_overconfident_rows()).encode(), "application/json")


async def start_service(stack, location):
    service = MonitorService(location)
    await service.start()
    stack.push_async_callback(service.stop)
    return service


def start_dispatcher(service, receiver, *, is_shared, **options):
    config = ReceiverConfig(name="pager", url=receiver.url, **options)
    dispatcher = Dispatcher(service, [config], is_shared=is_shared)
    dispatcher.start()
    return dispatcher


def test_message_is_not_resent_while_recording_its_result_fails(tmp_path):
    async def run_scenario(receiver):
        async with AsyncExitStack() as stack:
            service = await start_service(stack, StoreLocation(tmp_path))
            write_record, refusals = service.write_record, []

            async def write_to_full_disk(name, build_record):
                if receiver.attempts and len(refusals) < 2:
                    refusals.append(name)
                    raise Unavailable("the disk is full")
                return await write_record(name, build_record)

            service.write_record = write_to_full_disk
            dispatcher = start_dispatcher(service, receiver, is_shared=False)
            stack.push_async_callback(dispatcher.stop)
            await service.ingest_upload("falls", OVERCONFIDENT_UPLOAD)
            await wait_until(
                lambda: (
                    len(refusals) == 2
                    and not dispatcher.receiver_workers[0].count_queued_messages()
                )
            )

    with Receiver() as receiver:
        asyncio.run(run_scenario(receiver))
    assert len(receiver.attempts) == 1


def test_failing_receiver_is_paused_for_all_monitors(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatcher_module, "compute_backoff", lambda *_: 3600)

    async def run_scenario(failing, healthy):
        async with AsyncExitStack() as stack:
            service = await start_service(stack, StoreLocation(tmp_path))
            configs = [
                ReceiverConfig(name="failing", url=failing.url),
                ReceiverConfig(name="healthy", url=healthy.url),
            ]
            dispatcher = Dispatcher(service, configs, is_shared=False)
            dispatcher.start()
            stack.push_async_callback(dispatcher.stop)
            for index in range(10):
                await service.ingest_upload(f"m{index}", OVERCONFIDENT_UPLOAD)
            await wait_until(lambda: len(healthy.notices) == 10)
            assert dispatcher.receiver_workers[0].count_queued_messages() == 10

    with Receiver(default_reply=503) as failing, Receiver() as healthy:
        asyncio.run(run_scenario(failing, healthy))
    assert len(failing.attempts) == 1


def test_page_rejected_for_its_routing_key_is_counted_and_sent_once_that_is_corrected(tmp_path):
    async def run_scenario(receiver):
        for routing_key, rejected_count in (("wrong", 1), ("right", 0)):
            async with AsyncExitStack() as stack:
                service = await start_service(stack, StoreLocation(tmp_path))
                dispatcher = start_dispatcher(
                    service, receiver, is_shared=False, routing_key=routing_key
                )
                stack.push_async_callback(dispatcher.stop)
                (worker,) = dispatcher.receiver_workers
                if rejected_count:
                    await service.ingest_upload("falls", OVERCONFIDENT_UPLOAD)
                await wait_until(
                    lambda worker=worker, expected=rejected_count: (
                        worker.last_attempt and worker.count_rejected_messages() == expected
                    )
                )

    with Receiver(400) as receiver:
        asyncio.run(run_scenario(receiver))
    events = [(each.json["routing_key"], each.json["event_action"]) for each in receiver.attempts]
    assert events == [("wrong", "trigger"), ("right", "trigger")]


def test_changed_monitor_filter_applies_after_restart(tmp_path):
    async def run_scenario(receiver):
        async with AsyncExitStack() as stack:
            service = await start_service(stack, StoreLocation(tmp_path))
            old_dispatcher = start_dispatcher(service, receiver, is_shared=False, monitors=["old"])
            for name in ("new", "old"):
                await service.ingest_upload(name, OVERCONFIDENT_UPLOAD)
            await wait_until(lambda: receiver.notices)
            await old_dispatcher.stop()

            stack.push_async_callback(
                start_dispatcher(service, receiver, is_shared=False, monitors=["new"]).stop
            )
            await service.deploy_calibration("old", {"temperature": 1.01})
            await service.ingest_upload("old", OVERCONFIDENT_UPLOAD)
            await wait_until(lambda: not any(map(has_queued_messages, service.backlogs.values())))
            await wait_until(lambda: len(receiver.notices) >= 3)

    def has_queued_messages(backlog):
        return backlog["unrouted"] or backlog["waiting"]["pager"]

    with Receiver() as receiver:
        asyncio.run(run_scenario(receiver))
    assert sorted((each["data"]["monitor"], each["type"]) for each in receiver.notices) == [
        ("new", "alert.firing"),
        ("old", "alert.firing"),
        ("old", "alert.resolved"),
    ]


def test_replicas_send_each_message_once_and_take_over_expired_claim(
    tmp_path, require_program, monkeypatch
):
    monitors = [f"m{index}" for index in range(6)]

    async def run_scenario(receiver, location):
        async with AsyncExitStack() as stack:
            services = [await start_service(stack, location) for _ in range(2)]
            with monkeypatch.context() as patch:
                patch.setattr(dispatcher_module, "_CLAIM_MARGIN_SECONDS", 0)
                patch.setattr(dispatcher_module, "_SHUTDOWN_TIMEOUT_SECONDS", 0)
                first = start_dispatcher(services[0], receiver, is_shared=True, timeout=1)
                await services[0].ingest_upload("orphan", OVERCONFIDENT_UPLOAD)
                await wait_until(lambda: receiver.attempts)
                await first.stop()
            stack.push_async_callback(start_dispatcher(services[1], receiver, is_shared=True).stop)
            await wait_until(lambda: receiver.notices)

            stack.push_async_callback(start_dispatcher(services[0], receiver, is_shared=True).stop)
            for index, name in enumerate(monitors):
                await services[index % 2].ingest_upload(name, OVERCONFIDENT_UPLOAD)
                await services[1 - index % 2].deploy_calibration(name, {"temperature": 3})
            await wait_until(
                lambda: not any(service.backlogs.keys() - {"orphan"} for service in services)
            )
            await wait_until(lambda: len(receiver.notices) == 1 + 2 * len(monitors))

    with (
        NatsCluster(tmp_path, node_count=1, program=require_program("nats-server")) as nats,
        Receiver(HANG) as receiver,
    ):
        asyncio.run(run_scenario(receiver, StoreLocation(tmp_path, nats=nats.urls)))
    timed_out, retried, *rest = receiver.attempts
    assert timed_out.headers["webhook-id"] == retried.headers["webhook-id"]
    for name in monitors:
        notice_types = [each.json["type"] for each in rest if each.json["data"]["monitor"] == name]
        assert notice_types == ["alert.firing", "alert.resolved"]
