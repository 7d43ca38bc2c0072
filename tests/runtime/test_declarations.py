import pytest

from calibrant.errors import Conflict
from calibrant.runtime.declarations import build_patch
from calibrant.settings import Settings
from tests.support.service import build_upload, run_service

DECLARATION = {"temperature": 1.9, "events": {"pooling": "max", "timeout": "1m"}}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (DECLARATION, {}),
        ({}, DECLARATION),
        (DECLARATION, {"events": {"pooling": "max"}, "classes": ["ok", "fall"]}),
        ({"columns": {"outcome": "y", "prob": "p"}}, {"columns": {"prob": "p"}}),
        ({"columns": {"event": None}}, {"columns": {"id": None}}),
        ({"window": {"size": 5, "every": "1h"}}, {"window": {"every": "1h"}}),
        ({"abstain": {"quantile": 0.9}}, {"abstain": {"threshold": 0.2}}),
        ({}, {"alerts": {"no_data_after": None}}),
    ],
)
def test_patch_transforms_old_declaration_into_new(old, new):
    assert Settings.parse_mapping(old).apply_patch(build_patch(old, new)) == Settings.parse_mapping(
        new
    )


@pytest.mark.anyio
async def test_restart_preserves_api_changes(location, run_sql):
    async with run_service(location, {"m": DECLARATION}) as service:
        await service.deploy_calibration("m", {"temperature": 2.4})
        await service.configure_monitor("m", {"events": {"timeout": "2m"}}, replace=False)
    entries = run_sql("SELECT * FROM entries")
    async with run_service(location, {"m": DECLARATION}):
        assert run_sql("SELECT * FROM entries") == entries
    edited = {**DECLARATION, "events": {"pooling": "last", "timeout": "1m"}}
    async with run_service(location, {"m": edited}) as service:
        settings = (await service.get_report("m"))["settings"]
    assert settings["temperature"] == 2.4
    assert settings["events"] == {"pooling": "last", "timeout": "2m", "every": None}


@pytest.mark.anyio
async def test_deleted_monitor_is_recreated_only_by_rows_with_declared_settings(location):
    async with run_service(location, {"m": DECLARATION}) as service:
        await service.delete_monitor("m")
    async with run_service(location, {"m": DECLARATION}) as service:
        assert await service.list_monitors() == []
        await service.ingest_upload("m", build_upload({"prob": 0.5}))
        assert (await service.get_report("m"))["settings"]["temperature"] == 1.9


@pytest.mark.anyio
async def test_change_to_immutable_setting_aborts_startup(location):
    async with run_service(location, {"m": DECLARATION}) as service:
        await service.ingest_upload("m", build_upload({"prob": 0.5}))
    with pytest.raises(Conflict, match=r"monitor 'm': events\.pooling"):
        async with run_service(location, {"m": {}}):
            pass
    async with run_service(location, {"m": DECLARATION}) as service:
        assert service.readiness_error is None
