import re

from calibrant.dashboard import render_monitor_page, render_overview_page
from calibrant.dashboard.pages import PAGE_SIZE
from calibrant.engine import commands
from calibrant.engine.report import queries
from calibrant.report import MonitorDetails
from tests.support.reports import build_alert, build_summary


def get_listed_names(summaries, **query):
    page = render_overview_page(summaries, url="http://localhost/", **query)
    return re.findall(r'href="monitors/(.*?)"', page)


def test_overview_paginates_sorts_by_state_and_filters():
    healthy = [build_summary(name=f"m{index:03}", state="ok") for index in range(PAGE_SIZE + 5)]
    monitors = [
        *healthy,
        build_summary(name="y", state="error"),
        build_summary(name="z", state="firing"),
    ]
    assert get_listed_names(monitors) + get_listed_names(monitors, page=2) == [
        "z",
        "y",
        *(monitor["name"] for monitor in healthy),
    ]
    assert get_listed_names(monitors, search="M10", state="ok") == [
        "m100",
        "m101",
        "m102",
        "m103",
        "m104",
    ]


def test_overview_shows_last_scored_time():
    page = render_overview_page([build_summary(last_scored=1_700_000_000.0)], url="")
    assert '<time datetime="2023-11-14T22:13:20Z">14 Nov 2023, 22:13 UTC</time>' in page


def test_alert_summary_is_html_escaped():
    page = render_overview_page([build_summary(alerts=[build_alert(summary="<b>s17</b>")])], url="")
    assert "&lt;b&gt;s17&lt;/b&gt;" in page


def test_error_state_shows_cause_and_no_scores():
    empty_monitor, _ = commands.create_monitor("broken", {}, 0.0)
    report = queries.build_report(empty_monitor) | {
        "state": "error",
        "error": "its snapshot is damaged",
    }
    page = render_monitor_page(
        MonitorDetails(report, trend=[], segments=[], alerts=[], risk=None), url=""
    )
    assert "its snapshot is damaged" in page
    assert "<dd>" not in page + render_overview_page([build_summary(state="error")], url="")


def test_curl_command_shell_quotes_url():
    page = render_overview_page([], url="http://$(id)/")
    assert "&#39;http://$(id)/v1/monitors/my-model/predictions&#39;" in page
