"""The dashboard in headless Chromium, on real servers."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import showcase
from tests.support.server import Server

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PHONE_VIEWPORT = {"width": 375, "height": 740}
REFRESH_MS = 5000

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser_context(require_program):
    """One context, so that Plotly is compiled once. Tests advance its mock clock."""
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=require_program("chromium"), args=CHROMIUM_FLAGS
        )
        context = chromium.new_context()
        context.clock.install()
        yield context


@pytest.fixture(scope="module")
def server(browser_context, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("dashboard")) as server:
        showcase.create_monitors(server.http)
        yield server


@pytest.fixture
def page(browser_context):
    """A page that fails the test on a script error, a CSP violation or an external request."""
    page = browser_context.new_page()
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
    local_prefixes = ("http://127.0.0.1:", "file:", "data:")
    page.on(
        "request",
        lambda request: request.url.startswith(local_prefixes) or errors.append(request.url),
    )
    yield page
    page.close()
    assert not errors


def list_rendered_figures(page):
    return page.eval_on_selector_all(".plot:has(.main-svg .trace)", "all => all.map(p => p.id)")


@pytest.mark.parametrize(
    ("name", "verdict", "figures"),
    [
        ("fall-detector", "The temperature is stale", ["reliability", "trend", "factor", "risk"]),
        ("activity", "No calibration alert", ["reliability", "trend", "factor", "risk"]),
        ("turbine-nox", "The scale is stale", ["coverage", "trend", "factor", "risk"]),
        ("air-quality", "No calibration alert", ["coverage", "trend", "risk"]),
        ("tank-level", "Intervals are off their stated coverage", ["coverage", "trend", "risk"]),
        ("temperature", "No alert is firing", ["trend"]),
        ("unlabelled", "Nothing is scored yet", []),
        ("unused", "No predictions yet", []),
    ],
)
def test_verdict_and_figures_render_at_phone_width(server, page, name, verdict, figures):
    page.set_viewport_size(PHONE_VIEWPORT)
    page.goto(f"{server.url}/monitors/{name}")
    expect(page.locator(".verdict h2")).to_have_text(verdict)
    assert list_rendered_figures(page) == figures
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
    assert not {"None", "nan", "NaN", "undefined"} & set(page.inner_text("main").split())


def test_reliability_diagram_matches_report(server, page):
    bins = server.http.get("/v1/monitors/activity").json()["window"]["reliability"]
    nonempty_bins = [each for each in bins if each["count"]]
    page.goto(f"{server.url}/monitors/activity")
    _, points, bars = page.evaluate("document.getElementById('reliability').data")
    assert points["y"] == [each["accuracy"] for each in nonempty_bins]
    assert bars["y"] == [each["count"] for each in nonempty_bins]
    assert page.locator("#reliability .errorbar").count() == len(nonempty_bins)


def test_markup_in_source_name_is_escaped(server, page):
    page.goto(f"{server.url}/monitors/pumps")
    expect(page.locator(".verdict .chips")).to_contain_text(showcase.INJECTION_TEXT)
    expect(page.locator("#segments tbody tr").first).to_contain_text(showcase.INJECTION_TEXT)
    size = page.locator("#trend .main-svg").first.bounding_box()
    page.evaluate("document.querySelector('h1').id = 'before-refresh'")
    page.clock.fast_forward(REFRESH_MS)
    expect(page.locator("#before-refresh")).to_have_count(0)
    assert list_rendered_figures(page) == ["reliability", "trend", "factor", "risk"]
    assert page.locator("#trend .main-svg").first.bounding_box() == size
    assert page.locator("main img").count() == 0
    assert page.evaluate("window.injected") is None

    page.goto(server.url)
    page.get_by_role("searchbox").fill(showcase.INJECTION_TEXT)
    page.keyboard.press("Enter")
    expect(page.get_by_text("No monitor matches")).to_be_visible()
    expect(page.get_by_role("searchbox")).to_have_value(showcase.INJECTION_TEXT)


def test_overview_sorts_and_filters_by_state(server, page):
    page.goto(server.url)
    states = page.locator(".monitor .badge").all_text_contents()
    assert states == sorted(states, key=["firing", "warming up", "ok"].index)
    page.locator("a.tile", has_text="Firing").click()
    firing = ["fall-detector", "pumps", "tank-level", "turbine-nox"]
    expect(page.locator(".monitor strong")).to_have_text(firing)
    page.locator(".monitor").first.click()
    expect(page.locator("h1")).to_contain_text("fall-detector")


def test_figures_follow_color_scheme(server, page):
    page.goto(f"{server.url}/monitors/temperature")
    canvas = page.locator("#trend .main-svg").first
    expect(canvas).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(canvas).to_have_css("background-color", "rgb(23, 27, 36)")


def test_unknown_monitor_returns_404_page(server, page):
    assert page.goto(f"{server.url}/monitors/absent").status == 404
    expect(page.locator("main")).to_contain_text("absent")


def test_displayed_commands_succeed_and_page_refreshes(page, require_program, tmp_path):
    require_program("curl")

    def run_displayed_command(token):
        command = f"{page.inner_text('pre')} --fail -H 'Authorization: Bearer {token}'"
        subprocess.run(command, shell=True, check=True, capture_output=True)
        page.clock.fast_forward(REFRESH_MS)

    tokens = {"CALIBRANT_ADMIN_TOKEN": "admin", "CALIBRANT_READ_TOKEN": "read"}
    with Server(tmp_path, env=tokens) as server:
        page.goto(server.url)
        page.get_by_label("token").fill("read")
        page.get_by_role("button").click()
        expect(page.locator("h1")).to_have_text("No monitors yet")
        run_displayed_command("admin")
        expect(page.locator(".monitor strong")).to_have_text("my-model")

        stale_columns = showcase.draw_binary_columns(np.random.default_rng(0), np.full(8000, 2.0))
        server.http.post("/v1/monitors/stale/predictions", json=showcase.build_rows(stale_columns))
        page.goto(f"{server.url}/monitors/stale")
        assert page.locator("#trend .annotation").count() == 1
        run_displayed_command("admin")
        expect(page.locator("#alerts .badge").first).to_have_text("resolved")
        temperature = server.http.get("/v1/monitors/stale/calibration").json()["temperature"]
        assert temperature == pytest.approx(2, rel=0.15)

    page.clock.fast_forward(REFRESH_MS)
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_replay_html_is_self_contained_with_same_figures(page, tmp_path):
    columns = showcase.draw_binary_columns(
        np.random.default_rng(0), np.full(8000, 2.0), [showcase.INJECTION_TEXT, "b"]
    )
    log_path, html_path = tmp_path / "log.csv", tmp_path / "report.html"
    pyarrow.csv.write_csv(pa.Table.from_pylist(showcase.build_rows(columns)), log_path)
    command = [sys.executable, "-m", "calibrant", "replay", log_path, "--html", html_path]
    subprocess.run(command, check=True, capture_output=True)

    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(html_path.as_uri())
    page.clock.fast_forward(REFRESH_MS)
    assert list_rendered_figures(page) == ["reliability", "trend", "factor", "risk"]
    expect(page.locator("#segments")).to_contain_text(showcase.INJECTION_TEXT)
    assert page.evaluate("window.injected") is None
    assert requests == [html_path.as_uri()]
