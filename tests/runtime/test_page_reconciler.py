import json
import shutil
from contextlib import asynccontextmanager

import pytest

from calibrant.notify.receiver import Receiver as ReceiverConfig
from calibrant.runtime.backup import create_backup, restore_backup
from calibrant.runtime.dispatcher import Dispatcher
from calibrant.runtime.service import Upload
from calibrant.store import StoreLocation
from tests.support.overconfident import draw_overconfident_rows
from tests.support.receiver import Receiver
from tests.support.service import run_service, wait_until

pytestmark = pytest.mark.anyio

OVERCONFIDENT_UPLOAD = Upload(json.dumps(draw_overconfident_rows()).encode(), "application/json")


@asynccontextmanager
async def run_with_receiver(location, receiver):
    async with run_service(location) as service:
        config = ReceiverConfig(name="pager", url=receiver.url)
        dispatcher = Dispatcher(service, [config], is_shared=False)
        dispatcher.start()
        try:
            yield service
        finally:
            await dispatcher.stop()


async def wait_for_notices(receiver, count):
    """Return the types of each monitor's notices, without those that repeat a `webhook-id`."""
    await wait_until(lambda: len(receiver.notices) >= count)
    types = {}
    for notice in receiver.notices:
        types.setdefault(notice["data"]["monitor"], []).append(
            notice["type"].removeprefix("alert.")
        )
    return types


@pytest.fixture
async def receiver(location, tmp_path):
    """`kept` and `fixed` fired before the backup. Then `fixed` resolved, and two more fired."""
    with Receiver() as receiver:
        async with run_with_receiver(location, receiver) as service:
            await service.configure_monitor("later", {}, replace=True)
            for name in ("kept", "fixed"):
                await service.ingest_upload(name, OVERCONFIDENT_UPLOAD)
            await wait_for_notices(receiver, 2)
            await wait_until(
                lambda: not any(each["waiting"]["pager"] for each in service.backlogs.values())
            )
            await create_backup(location, tmp_path / "backup")
            await service.deploy_calibration("fixed", {"temperature": 3})
            for name in ("later", "broken"):
                await service.ingest_upload(name, OVERCONFIDENT_UPLOAD)
            await wait_for_notices(receiver, 5)
        yield receiver


@pytest.mark.parametrize("is_moved", [False, True])
async def test_restore_resolves_later_pages_and_reopens_closed_ones(
    receiver, location, tmp_path, run_sql, is_moved
):
    run_sql("UPDATE chunks SET data = x'00' WHERE monitor = 'broken'")
    run_sql("UPDATE entries SET data = x'00' WHERE monitor = 'broken'")
    moved = location.data_dir.move(tmp_path / "moved") if is_moved else None
    target = location if is_moved else StoreLocation(tmp_path / "target")
    assert (await restore_backup(tmp_path / "backup", target, moved)).resolved_count == 2
    async with run_with_receiver(target, receiver) as service:
        await wait_for_notices(receiver, 8)
        await service.deploy_calibration("fixed", {"temperature": 3})
        assert await wait_for_notices(receiver, 9) == {
            "kept": ["firing"],
            "fixed": ["firing", "resolved", "firing", "resolved"],
            "later": ["firing", "resolved"],
            "broken": ["firing", "resolved"],
        }
    firing, resolved = (
        each["data"] for each in receiver.notices if each["data"]["monitor"] == "broken"
    )
    assert resolved["id"] == firing["id"]
    assert "restored from a backup" in resolved["summary"]


async def test_restore_without_the_replaced_store_announces_firing_alerts_again(
    receiver, location, tmp_path
):
    shutil.rmtree(location.data_dir)
    assert (await restore_backup(tmp_path / "backup", location)).replaced_directory is None
    async with run_with_receiver(location, receiver):
        types = await wait_for_notices(receiver, 7)
    assert types["kept"] == ["firing", "updated"]
    assert types["fixed"] == ["firing", "resolved", "updated"]
