"""The documentation's tables and links match the code."""

import re
from pathlib import Path
from typing import get_args

import pytest
from ruamel.yaml import YAML

from calibrant import report
from calibrant.server.config import Config
from calibrant.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def convert_heading_to_anchor(heading):
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def test_settings_table_lists_every_setting_with_default():
    defaults = {}
    for name, value in Settings().model_dump(mode="json").items():
        if isinstance(value, dict) and value:
            defaults |= {f"{name}.{field}": default for field, default in value.items()}
        else:
            defaults[name] = value
    table = read_page("settings").partition("## Changing")[0]
    rows = re.findall(r"^\| `([\w.]+)` \|(?: `(.*?)`)? \|", table, re.MULTILINE)
    yaml = YAML(typ="safe")
    assert {name: yaml.load(default) for name, default in rows} == defaults


@pytest.mark.parametrize(
    ("name", "identifiers"),
    [
        ("scores", [*report.Scores.__annotations__, *report.Report.__annotations__]),
        ("scores", report.Counts.__annotations__),
        ("alerts", [*get_args(report.AlertKind), *report.Alert.__annotations__]),
        ("conformal", report.ConformalReport.__annotations__),
        ("operations", Config.model_fields),
    ],
)
def test_every_public_name_is_documented(name, identifiers):
    code = " ".join(re.findall(r"```.*?```|`.*?`", read_page(name), re.DOTALL))
    assert set(identifiers) - set(re.findall(r"\w+", code)) == set()


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_relative_links_and_anchors_resolve(path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]+))?\)", path.read_text()):
        target_path = path.parent / target if target else path
        assert target_path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text(), re.MULTILINE)
            assert anchor in map(convert_heading_to_anchor, headings)


def test_paths_in_architecture_page_exist():
    paths = re.findall(
        r"`((?:engine|server|runtime|stats|store|notify|formats)/\S+)`", read_page("architecture")
    )
    assert paths
    assert [path for path in paths if not (ROOT / "service/calibrant" / path).exists()] == []
