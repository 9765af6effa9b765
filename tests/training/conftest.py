import pytest
from tiny import build


@pytest.fixture
def model(tmp_path):
    build(tmp_path / "model")
    return tmp_path / "model"
