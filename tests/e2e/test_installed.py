"""The package's entry point and data files. CI also runs this against the built wheel."""

import re
import subprocess
import sys
from pathlib import Path

from tests.support.server import Server


def test_serve_provides_pages_and_assets(tmp_path):
    with Server(tmp_path) as server:
        server.http.post("/v1/monitors/m/predictions", json={"prob": 0.8, "outcome": 1})
        assert 'calibrant_predictions_total{monitor="m"} 1' in server.http.get("/metrics").text
        for path in ("/monitors/m", "/docs"):
            page = server.http.get(path)
            asset_urls = re.findall(
                r'<(?:script|link)[^>]*(?:src|href)="(?!data:)([^"]+)"', page.text
            )
            assert {server.http.get(page.url.join(url)).status_code for url in asset_urls} == {200}


def test_entry_point_replay_writes_html(tmp_path):
    (tmp_path / "log.csv").write_text("mean,std,outcome\n0,1,0.5\n1,1,0.2\n")
    command = [
        Path(sys.executable).with_name("calibrant"),
        "replay",
        "log.csv",
        "--html",
        "out.html",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert "Plotly" in (tmp_path / "out.html").read_text()
