import pytest

from support.observer import Observer
from support.workspace import Workspace


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture(scope="session")
def observer(tmp_path_factory):
    return Observer(tmp_path_factory.mktemp("observer"))
