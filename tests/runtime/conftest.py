import sqlite3
from contextlib import closing

import pytest

from calibrant.store import StoreLocation
from calibrant.store.sqlite import FILE_NAME


@pytest.fixture
def location(tmp_path):
    return StoreLocation(tmp_path / "data")


@pytest.fixture
def run_sql(location):
    """Return a function that runs a statement directly on the SQLite journal."""

    def run_statement(statement, *parameters):
        with closing(sqlite3.connect(location.data_dir / FILE_NAME)) as connection, connection:
            return connection.execute(statement, parameters).fetchall()

    return run_statement
