"""Durable storage: a journal of records and snapshots, in SQLite or on NATS JetStream."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from calibrant.errors import Unavailable
from calibrant.store.journal import Journal
from calibrant.store.sqlite import SqliteJournal

# These import `nats`, which is an optional dependency.
lazy from calibrant.store.jetstream import JetStreamJournal
lazy from calibrant.store.streams import StreamClient


@dataclass(frozen=True)
class StoreLocation:
    """A SQLite store in `data_dir` or, if `nats` lists any server URLs, a JetStream store.

    `nats` is excluded from the repr because the URLs may contain passwords.
    """

    data_dir: Path
    nats: tuple[str, ...] = field(default=(), repr=False)
    nats_creds: Path | None = None
    nats_ca: Path | None = None
    nats_cert: Path | None = None
    nats_key: Path | None = None

    async def open_journal(self) -> Journal:
        if not self.nats:
            return SqliteJournal.open_directory(self.data_dir)
        if find_spec("nats") is None:
            raise Unavailable("--nats needs calibrant's `cluster` extra, which is not installed")
        client = await StreamClient.connect(
            self.nats,
            credentials_file=self.nats_creds,
            ca_file=self.nats_ca,
            cert_file=self.nats_cert,
            key_file=self.nats_key,
        )
        return await JetStreamJournal.open(client)
