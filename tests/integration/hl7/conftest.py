import shutil

import pytest

from dicom_node.ledger.database import SQLITE_FILE, Ledger
from dicom_node.settings import Settings
from tests.support.stepped import Pacs, SteppedNode


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    folder = tmp_path_factory.mktemp("migrated")
    Ledger(Settings(data_dir=folder), create=True).engine.dispose()
    return folder / SQLITE_FILE


@pytest.fixture
def pacs():
    return Pacs("PACS")


@pytest.fixture
def node(tmp_path, pacs, empty_database):
    (tmp_path / "node").mkdir()
    shutil.copy(empty_database, tmp_path / "node")
    return SteppedNode(tmp_path / "node", pacs)
