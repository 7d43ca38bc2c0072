"""The NATS connection: authentication, TLS, version checks and lost replies."""

import asyncio
import base64
import json
import os
import subprocess
from contextlib import aclosing

import nats
import nkeys
import pytest
from nats.js import JetStreamContext
from nats.js.errors import APIError

from calibrant.errors import Unavailable
from calibrant.store import StoreLocation, streams
from calibrant.store.journal import NewerFormatError, WriteConflictError
from tests.support.nats import NatsCluster

pytestmark = pytest.mark.anyio


@pytest.fixture
def create_server(require_program, tmp_path):
    return lambda extra="": NatsCluster(tmp_path, 1, extra, require_program("nats-server"))


@pytest.fixture
def shorten_startup_timeout(monkeypatch):
    return lambda: monkeypatch.setattr(streams, "_STARTUP_TIMEOUT_SECONDS", 2.5)


async def can_append(location):
    async with aclosing(await location.open_journal()) as journal:
        await journal.append_entry("m", 1, b"entry")
        return await journal.get_head_position("m") == 1


async def test_url_password_authenticates_and_is_never_logged(
    create_server, shorten_startup_timeout, tmp_path, caplog
):
    with create_server('authorization { user: me, password: "p@ss" }') as server:
        address = server.urls[0].removeprefix("nats://")
        assert await can_append(StoreLocation(tmp_path, (f"nats://me:p%40ss@{address}",)))
        shorten_startup_timeout()
        wrong_password = StoreLocation(tmp_path, (f"nats://me:hunter2@{address}",))
        with pytest.raises(Unavailable, match="Authorization") as refusal:
            await wrong_password.open_journal()
    assert "hunter2" not in f"{refusal.value} {wrong_password} {caplog.text}"


def generate_key_pair(prefix):
    """Return a key pair and its public key. `prefix` selects operator, account or user."""
    pair = nkeys.from_seed(nkeys.encode_seed(os.urandom(32), prefix))
    return pair, pair.public_key.decode()


def build_jwt(issuer, subject, **claims):
    def encode_base64(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    header = {"typ": "JWT", "alg": "ed25519-nkey"}
    body = {"iss": issuer.public_key.decode(), "sub": subject, "nats": {"version": 2, **claims}}
    signed = b".".join(encode_base64(json.dumps(part).encode()) for part in (header, body))
    return (signed + b"." + encode_base64(issuer.sign(signed))).decode()


async def test_credentials_file_authenticates(create_server, tmp_path):
    operator, operator_id = generate_key_pair(nkeys.PREFIX_BYTE_OPERATOR)
    account, account_id = generate_key_pair(nkeys.PREFIX_BYTE_ACCOUNT)
    _, system_id = generate_key_pair(nkeys.PREFIX_BYTE_ACCOUNT)
    user, user_id = generate_key_pair(nkeys.PREFIX_BYTE_USER)
    unlimited = dict.fromkeys(("subs", "data", "payload"), -1)
    limits = unlimited | dict.fromkeys(("conn", "disk_storage", "streams"), -1)
    (tmp_path / "user.creds").write_text(
        f"-----BEGIN NATS USER JWT-----\n{build_jwt(account, user_id, type='user', **unlimited)}\n"
        "------END NATS USER JWT------\n"
        f"-----BEGIN USER NKEY SEED-----\n{user.seed.decode()}\n------END USER NKEY SEED------\n"
    )
    accounts = {
        account_id: build_jwt(operator, account_id, type="account", limits=limits),
        system_id: build_jwt(operator, system_id, type="account"),
    }
    with create_server(
        f"operator: {build_jwt(operator, operator_id, type='operator')}\n"
        f"system_account: {system_id}\n"
        f"resolver: MEMORY\nresolver_preload: {json.dumps(accounts)}"
    ) as server:
        assert await can_append(
            StoreLocation(tmp_path, server.urls, nats_creds=tmp_path / "user.creds")
        )


@pytest.fixture
def create_certificate(require_program, tmp_path):
    """Return a function that writes a certificate and its key, self-signed by default."""

    def run_openssl(name, options=""):
        request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
        files = f"-addext subjectAltName=IP:127.0.0.1 -out {name}.pem -keyout {name}.key"
        command = [require_program("openssl"), *f"{request} {files} {options}".split()]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        return tmp_path / f"{name}.pem", tmp_path / f"{name}.key"

    return run_openssl


async def test_mutual_tls_verifies_certificates(
    create_server, shorten_startup_timeout, create_certificate, tmp_path
):
    cert, key = create_certificate("cert")
    with create_server(
        "tls { cert_file: cert.pem, key_file: cert.key, ca_file: cert.pem, verify: true }"
    ) as server:
        assert await can_append(
            StoreLocation(tmp_path, server.urls, nats_ca=cert, nats_cert=cert, nats_key=key)
        )
        shorten_startup_timeout()
        with pytest.raises(Unavailable, match=r"certificate was refused \(self.signed"):
            await StoreLocation(tmp_path, server.urls, nats_cert=cert, nats_key=key).open_journal()


async def test_ca_without_key_usage_is_refused_with_that_cause(
    create_server, shorten_startup_timeout, create_certificate, tmp_path
):
    ca, _ = create_certificate("ca")
    create_certificate("node", "-CA ca.pem -CAkey ca.key")
    with create_server("tls { cert_file: node.pem, key_file: node.key }") as server:
        shorten_startup_timeout()
        with pytest.raises(Unavailable, match=r"key usage.*A private CA"):
            await StoreLocation(tmp_path, server.urls, nats_ca=ca).open_journal()


async def test_old_server_and_newer_format_are_refused(create_server, tmp_path, monkeypatch):
    with create_server() as server:
        location = StoreLocation(tmp_path, server.urls)
        assert await can_append(location)
        monkeypatch.setattr(streams, "FORMAT", 0)
        with pytest.raises(NewerFormatError):
            await location.open_journal()
        monkeypatch.setattr(streams, "MIN_SERVER_VERSION", (99, 0, 0))
        with pytest.raises(Unavailable, match=r"99\.0\.0 or later"):
            await location.open_journal()


@pytest.mark.parametrize("is_stored", [False, True])
async def test_append_with_lost_reply_is_stored_once(
    create_server, tmp_path, monkeypatch, is_stored
):
    publish = JetStreamContext.publish

    async def publish_then_time_out(*arguments, **options):
        monkeypatch.setattr(JetStreamContext, "publish", publish)
        if is_stored:
            await publish(*arguments, **options)
        raise nats.errors.TimeoutError

    with create_server() as server:
        async with aclosing(await StoreLocation(tmp_path, server.urls).open_journal()) as journal:
            monkeypatch.setattr(JetStreamContext, "publish", publish_then_time_out)
            await journal.append_entry("m", 1, b"one")
            await journal.append_entry("m", 2, b"two")
            assert [entry.data async for entry in journal.read_entries("m", 0)] == [b"one", b"two"]


@pytest.mark.parametrize("has_lost_race", [False, True])
async def test_write_in_flight_is_a_conflict_only_if_it_is_stored(
    create_server, tmp_path, monkeypatch, has_lost_race
):
    publish = JetStreamContext.publish

    async def report_write_in_flight(context, subject, data, **options):
        monkeypatch.setattr(JetStreamContext, "publish", publish)
        if has_lost_race:
            await publish(context, subject, b"another replica's entry")
        raise APIError(400, err_code=10164)

    with create_server() as server:
        async with aclosing(await StoreLocation(tmp_path, server.urls).open_journal()) as journal:
            monkeypatch.setattr(JetStreamContext, "publish", report_write_in_flight)
            if has_lost_race:
                with pytest.raises(WriteConflictError):
                    await journal.append_entry("m", 1, b"one")
            else:
                await journal.append_entry("m", 1, b"one")
                assert await journal.get_head_position("m") == 1


async def test_interrupted_trim_of_a_deleted_monitor_is_completed(create_server, tmp_path):
    with create_server() as server:
        async with aclosing(await StoreLocation(tmp_path, server.urls).open_journal()) as journal:
            for name, last_entry in (("deleted", b""), ("live", b"entry")):
                await journal.append_entry(name, 1, b"entry")
                await journal.save_snapshot(name, 1, [b"state"])
                await journal.append_entry(name, 2, last_entry)
            await journal.trim_deleted_monitors()
            assert [await journal.list_snapshots(name) for name in ("deleted", "live")] == [[], [1]]


async def test_trim_at_first_stream_sequence_deletes_nothing(create_server, tmp_path):
    with create_server() as server:
        async with aclosing(await StoreLocation(tmp_path, server.urls).open_journal()) as journal:
            for position in (1, 2):
                await journal.append_entry("m", position, b"entry")
                await journal.save_snapshot("m", position, [b"state"])
            await journal.trim_before("m", 1)
            assert await journal.list_snapshots("m") == [2, 1]
            assert await journal.get_head_position("m") == 2


async def test_cancellation_concurrent_with_reply_propagates(create_server, tmp_path):
    async def poll_head(journal):
        for _ in range(1_000):
            await journal.get_head_position("m")

    with create_server() as server:
        async with aclosing(await StoreLocation(tmp_path, server.urls).open_journal()) as journal:
            for yield_count in range(200):
                poll_task = asyncio.create_task(poll_head(journal))
                for _ in range(yield_count):
                    await asyncio.sleep(0)
                poll_task.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await poll_task
