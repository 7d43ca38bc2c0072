import os
import shutil
import sqlite3
from contextlib import aclosing, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from calibrant.errors import Conflict, Unavailable
from calibrant.store.journal import FORMAT, TOMBSTONE, NewerFormatError
from calibrant.store.sqlite import FILE_NAME, SqliteJournal

pytestmark = pytest.mark.anyio


async def test_directory_is_locked_while_open(tmp_path):
    async with aclosing(SqliteJournal.open_directory(tmp_path)):
        with pytest.raises(Conflict, match="another calibrant"):
            SqliteJournal.open_directory(tmp_path)
    await SqliteJournal.open_directory(tmp_path).aclose()


async def test_newer_format_is_refused_and_unmodified(tmp_path):
    await SqliteJournal.open_directory(tmp_path).aclose()
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as connection:
        connection.execute(f"PRAGMA user_version = {FORMAT + 1}")
    original = (tmp_path / FILE_NAME).read_bytes()
    with pytest.raises(NewerFormatError, match="upgrade calibrant"):
        SqliteJournal.open_directory(tmp_path)
    assert (tmp_path / FILE_NAME).read_bytes() == original


async def test_non_database_file_is_refused_and_unmodified(tmp_path):
    (tmp_path / FILE_NAME).write_text("ts,prob\n" * 100)
    with pytest.raises(Unavailable, match="not a database"):
        SqliteJournal.open_directory(tmp_path)
    assert (tmp_path / FILE_NAME).read_text() == "ts,prob\n" * 100


async def test_read_only_journal_is_isolated_from_later_writes(tmp_path):
    async with aclosing(SqliteJournal.open_directory(tmp_path)) as writer:
        await writer.append_entry("falls", 1, b"one")
        async with aclosing(SqliteJournal.open_read_only(tmp_path / FILE_NAME)) as reader:
            await writer.append_entry("falls", 2, TOMBSTONE)
            await writer.trim_before("falls", 2)
            assert await writer.list_monitors() == []
            assert await reader.list_monitors() == ["falls"]
            assert [entry async for entry in reader.read_entries("falls", 0)] == [(1, b"one")]


@pytest.mark.parametrize("suffixes", [[""], ["", "-wal"], ["", "-wal", "-shm"]])
async def test_stopped_store_is_read_in_a_read_only_directory(tmp_path, suffixes):
    """A crash leaves the write-ahead log, which then holds the entry."""
    with TemporaryDirectory() as directory:  # unlike `tmp_path`, another user can reach it
        async with aclosing(SqliteJournal.open_directory(tmp_path)) as writer:
            await writer.append_entry("falls", 1, b"one")
            for suffix in suffixes:
                shutil.copy(tmp_path / (FILE_NAME + suffix), directory)
        if suffixes == [""]:
            shutil.copy(tmp_path / FILE_NAME, directory)
        Path(directory).chmod(0o555)  # noqa: ASYNC240
        user_id = os.geteuid()
        os.seteuid(user_id or 65534)  # permissions do not restrict root
        try:
            async with aclosing(SqliteJournal.open_read_only(Path(directory, FILE_NAME))) as reader:
                assert [entry async for entry in reader.read_entries("falls", 0)] == [(1, b"one")]
        finally:
            os.seteuid(user_id)
