import tarfile

import pytest

from calibrant.store.journal import FORMAT
from tests.upgrade.write_fixtures import FIXTURES


@pytest.fixture(params=range(1, FORMAT + 1), ids="format-{}".format)
def format_version(request):
    return request.param


@pytest.fixture
def stores(format_version, tmp_path):
    """A directory with the stores that the release of one format wrote; see write_fixtures.py."""
    with tarfile.open(FIXTURES / f"format-{format_version}.tar.xz") as archive:
        archive.extractall(tmp_path)
    return tmp_path
