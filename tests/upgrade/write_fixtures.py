"""Writes the stores of one format, which every later release must open.

    python -m tests.upgrade.write_fixtures FORMAT [CHECKOUT]

CHECKOUT is a checkout of the release that writes FORMAT; the default is this one. `nats-server`
must be on the path. Run it once for each new format, and never replace an earlier fixture.
"""

import json
import shutil
import sys
import tarfile
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.nats import NatsCluster
from tests.support.processes import run_calibrant
from tests.support.receiver import Receiver
from tests.support.server import Server
from tests.upgrade import scenario

FIXTURES = Path(__file__).parent / "fixtures"
#: Long enough for the dispatcher to route new notices and attempt each once.
_DISPATCH_SECONDS = 3


@contextmanager
def open_store(directory, kind):
    """Yield the flags of `calibrant serve` for the "sqlite" or "nats" store in `directory`."""
    if kind == "sqlite":
        yield ()
    else:
        with NatsCluster(directory, 1) as nats:
            yield nats.flags


def index_notices(receiver):
    """Return the notices that `receiver` has accepted, by message id."""
    return {each.headers["webhook-id"]: each.json for each in receiver.successful_attempts}


def write_stores(output_directory, kind, env):
    """Write a store as a crash and as a clean stop leave it, and what the writer then replies."""
    directory, config_path = output_directory.parent / kind, output_directory.parent / "config"

    @contextmanager
    def run_server():
        with (
            open_store(directory, kind) as flags,
            Server(directory, *flags, *config, env=env) as server,
        ):
            yield server

    def copy_store(name):
        ignored = shutil.ignore_patterns("*.conf", "*.log", "*-shm", "lock")
        shutil.copytree(directory, output_directory / f"{kind}-{name}", ignore=ignored)

    with Receiver() as pager, Receiver(default_reply=503) as chat:
        config = scenario.write_config(config_path, pager, chat)
        with run_server() as server:
            scenario.send_before_snapshot(server.http)
            time.sleep(_DISPATCH_SECONDS)
            server.stop()
        with run_server() as server:
            scenario.send_after_snapshot(server.http)
            time.sleep(_DISPATCH_SECONDS)
            expected = {"stored": scenario.read_monitors(server.http), "paged": pager.notices}
        copy_store("crashed")
        with run_server() as server:
            assert scenario.read_monitors(server.http) == expected["stored"]
            server.stop()
        copy_store("stopped")
        if kind == "sqlite":
            arguments = ("backup", output_directory / "backup", "--data-dir", directory)
            run_calibrant(*arguments, env=env).check_returncode()
        chat.default_reply = 200
        with run_server() as server:
            while (
                'calibrant_webhook_backlog{receiver="chat"} 0'
                not in server.http.get("/metrics").text
            ):
                time.sleep(0.5)
            expected["unsent"] = index_notices(chat)
            expected["receipts"] = scenario.send_after_upgrade(server.http)
            expected["continued"] = scenario.read_monitors(server.http)
    (output_directory / f"{kind}.json").write_text(json.dumps(expected))


def main(format_version, checkout=Path(__file__).parents[2]):
    env = {"PYTHONPATH": str(Path(checkout, "service").resolve())}
    with tempfile.TemporaryDirectory() as scratch_directory:
        output_directory = Path(scratch_directory, "output")
        for kind in ("sqlite", "nats"):
            write_stores(output_directory, kind, env)
        with tarfile.open(
            FIXTURES / f"format-{format_version}.tar.xz", "w:xz", preset=9
        ) as archive:
            archive.add(output_directory, ".")


if __name__ == "__main__":
    main(*sys.argv[1:])
