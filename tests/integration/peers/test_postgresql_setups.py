"""The node runs on PostgreSQL as hospitals set it up."""

import pytest
from sqlalchemy import inspect

from dicom_node.ledger import backup, database
from dicom_node.settings import Settings
from tests.support import servers
from tests.support.stepped import Pacs, SteppedNode, small_study


@pytest.fixture(scope="module")
def url():
    with servers.postgresql() as running:
        yield running


def test_a_node_runs_behind_pgbouncer(tmp_path, url):
    with servers.pgbouncer(url) as pooled:
        node = SteppedNode(tmp_path, Pacs("PACS"), database_url=pooled)
        node.run(small_study(8))
        assert node.state() == "delivered"
        node.ledger.engine.dispose()


def test_a_search_path_in_the_url_is_kept(tmp_path, url):
    engine = database.connect(Settings(database_url=url))
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE SCHEMA imaging")
    node = SteppedNode(tmp_path / "node", database_url=f"{url}?options=-c%20search_path%3Dimaging")
    assert "audit_event" in inspect(engine).get_table_names("imaging")
    backup.write_backup(node.settings, tmp_path / "backup", "test")
    assert (tmp_path / "backup" / backup.POSTGRESQL).stat().st_size
    node.ledger.engine.dispose()
    engine.dispose()
