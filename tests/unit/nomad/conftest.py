import pytest

from tests.lab.fake_nomad_state import StateFile


@pytest.fixture
def file(tmp_path):
    file = StateFile(tmp_path / "client")
    yield file
    file.close()
