import pytest

from tests.helpers import read_file


@pytest.fixture
def read(tmp_path):
    def read_contents(contents, **keys):
        (tmp_path / "load").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return read_file(tmp_path / "load", **keys)

    return read_contents
