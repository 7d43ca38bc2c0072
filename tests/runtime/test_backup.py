import sqlite3
from contextlib import closing

import pytest

from calibrant.errors import Conflict, Invalid, NotFound, Unavailable
from calibrant.runtime.backup import create_backup, restore_backup
from calibrant.store import StoreLocation
from tests.support.service import build_upload, run_service, simulate_binary_rows

pytestmark = pytest.mark.anyio

DECLARATIONS = {"a": {"temperature": 1.5}}
UPLOAD = build_upload(simulate_binary_rows(300), idempotency_key="k")


@pytest.fixture
async def backup(location, tmp_path):
    """The path of a running service's backup, and the reports of its monitors."""
    path = tmp_path / "backups" / "all.backup"
    path.parent.mkdir()
    async with run_service(location, DECLARATIONS) as service:
        for name in "abc":
            await service.ingest_upload(name, UPLOAD)
        await service.deploy_calibration("a", {"temperature": 2.0})
        await service.delete_monitor("c")
        assert await create_backup(location, path) == (2, {})
        return path, [await service.get_report(name) for name in "ab"]


async def test_restore_reproduces_reports_and_idempotency_keys(backup, location, tmp_path):
    path, reports = backup
    target = StoreLocation(tmp_path / "target")
    assert await restore_backup(path, target) == (2, location.data_dir.resolve(), 0)
    assert list(path.parent.iterdir()) == [path]
    async with run_service(target, DECLARATIONS) as service:
        await service.ingest_upload("b", UPLOAD)
        assert [await service.get_report(name) for name in await service.list_monitors()] == reports


async def test_restore_refuses_nonempty_store(backup, location):
    with pytest.raises(Conflict, match="already holds"):
        await restore_backup(backup[0], location)


async def test_restore_refuses_corrupt_backup_before_writing(backup, tmp_path):
    with closing(sqlite3.connect(backup[0])) as connection, connection:
        connection.execute("UPDATE chunks SET data = x'00' WHERE monitor = 'b'")
    with pytest.raises(Unavailable, match=r"monitor 'b' in .* is corrupt"):
        await restore_backup(backup[0], StoreLocation(tmp_path / "target"))
    assert not (tmp_path / "target").exists()


async def test_backup_reports_monitors_in_error(backup, location, run_sql):
    run_sql("INSERT INTO entries VALUES ('b', 9, x'00')")
    monitor_count, errors = await create_backup(location, backup[0])
    assert (monitor_count, list(errors)) == (1, ["b"])


async def test_backup_refuses_missing_store_and_directory_as_output(backup, location, tmp_path):
    with pytest.raises(NotFound, match="--data-dir"):
        await create_backup(StoreLocation(tmp_path / "typo"), tmp_path / "out")
    with pytest.raises(Invalid):
        await create_backup(location, location.data_dir)
