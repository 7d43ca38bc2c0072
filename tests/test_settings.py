import pytest

from calibrant.errors import Invalid
from calibrant.settings import Settings


@pytest.mark.parametrize(
    ("value", "seconds", "serialized"),
    [("90s", 90, "90s"), ("1h30m", 5_400, "90m"), (0.25, 0.25, "0.25s"), ("1d", 86_400, "24h")],
)
def test_duration_is_parsed_and_serialized(value, seconds, serialized):
    settings = Settings.parse_mapping({"events": {"timeout": value}})
    assert settings.events.timeout == seconds
    assert settings.model_dump(mode="json")["events"]["timeout"] == serialized


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [
        ({"temprature": 2}, "temprature: there is no such setting"),
        ({"temperature": 0}, "temperature"),
        ({"temperature": True}, "temperature"),
        ({"coverage": 90}, "coverage"),
        ({"events": {"timeout": "soon"}}, "events.timeout"),
        ({"timezone": "Mars/Olympus"}, "timezone: .*'Mars/Olympus'"),
        ({"classes": ["a", "a"]}, "classes: .*'a' appears 2 times"),
        ({"abstain": {"quantile": 0.9, "threshold": 0.1}}, "not both"),
    ],
)
def test_validation_error_names_setting(value, expected_message):
    with pytest.raises(Invalid, match=expected_message):
        Settings.parse_mapping(value)


def test_patch_clears_mutually_exclusive_setting():
    settings = Settings.parse_mapping({"abstain": {"quantile": 0.9}, "window": {"every": "1h"}})
    patched = settings.apply_patch({"abstain": {"threshold": 0.2}, "window": {"size": 10}})
    assert (patched.abstain.quantile, patched.window.every) == (None, None)


def test_null_in_patch_restores_default():
    settings = Settings.parse_mapping(
        {"coverage": 0.8, "columns": {"ts": "time"}, "window": {"size": 5}}
    )
    patch = {"coverage": None, "columns": None, "window": {"size": None}}
    assert settings.apply_patch(patch) == Settings()


def test_null_column_is_switched_off_and_empty_string_removes_it():
    settings = Settings.parse_mapping({"columns": {"ts": "time", "event": "kind"}})
    switched_off = settings.apply_patch({"columns": {"event": None, "id": None}})
    assert switched_off.columns == {"ts": "time", "event": None, "id": None}
    assert switched_off.apply_patch({"coverage": 0.8}).columns == switched_off.columns
    assert switched_off.apply_patch({"columns": {"event": "", "ts": ""}}).columns == {"id": None}


@pytest.mark.parametrize(
    ("ts_format", "cause"),
    [
        ("%d/%m %H:%M", "no year"),
        ("%H:%M:%S", "no year"),
        ("yyyy-MM-dd", "no year"),
        ("%Y %Q", "directive"),
        ("%Y-%M-%d", "would read 2024-03-14 15:16:17 as 2024-01-14 00:16:00"),
        ("%Y-%m-%d %I:%M", "as 2024-03-14 03:16:00"),
        ("%Y-W%W", "as 2024-01-01"),
    ],
)
def test_invalid_ts_format_is_refused_unless_already_stored(ts_format, cause):
    for parse in (Settings.parse_mapping, Settings().apply_patch):
        with pytest.raises(Invalid, match=f"ts_format: .*{cause}"):
            parse({"ts_format": ts_format})
    stored = Settings.model_validate({"ts_format": ts_format})
    assert stored.apply_patch({"coverage": 0.8}).ts_format == ts_format
