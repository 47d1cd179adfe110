"""`scopenode backup`, of a running node, on both databases."""

import shutil
from contextlib import ExitStack

import pytest
from click.testing import CliRunner
from sqlalchemy import create_engine

from dicom_node.cli import main
from tests.support import servers
from tests.support.programs import free_port, wait_for
from tests.support.studies import cited, of_kind, send, study


def command(*arguments, env=None):
    return CliRunner().invoke(main, ["backup", *map(str, arguments)], env=env, catch_exceptions=False)


def databases(stack):
    """Two, of which the second is empty."""
    url = stack.enter_context(servers.postgresql())
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"), isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql("CREATE DATABASE restored")
    engine.dispose()
    return [{"SCOPENODE_DATABASE_URL": each} for each in (url, f"{url.removesuffix('postgres')}restored")]


@pytest.mark.parametrize("database", ["SQLite", pytest.param("PostgreSQL", marks=pytest.mark.slow)])
def test_a_restored_node_finishes_the_work_of_a_lost_one(tmp_path, database):
    port, kept = free_port(), tmp_path / "backup"
    flags = ["--destination", f"PACS@127.0.0.1:{port}", "--allow-research"]
    images, purged = study(), study(positives=[False], BodyPartExamined="", StudyDescription="")
    (tmp_path / "lost").mkdir()
    with ExitStack() as stack:
        lost_env, new_env = databases(stack) if database == "PostgreSQL" else ({}, {})
        with servers.node(tmp_path / "lost", *flags, env=lost_env) as lost:
            write = "write", kept, "--data-dir", lost.data_dir
            assert send(lost.port, purged) == [0]
            assert command(*write, env=lost_env).exit_code == 0
            [purged_copy] = kept.glob("spool/images/*")
            assert lost.command("discard", 1, "--yes").returncode == 0
            assert send(lost.port, images) == [0, 0]
            assert command(*write, env=lost_env).exit_code == 0
            assert not purged_copy.exists()
            unmounted = lost_env | {"SCOPENODE_SPOOL_DIR": str(tmp_path / "unmounted")}
            assert "is not there" in command(*write, env=unmounted).stderr
            assert "folder of its own" in command("write", tmp_path, *write[2:], env=lost_env).output
            assert "folder of its own" in command("write", lost.data_dir, *write[2:], env=lost_env).output
        shutil.rmtree(lost.data_dir)
        (kept / "spool/images/too-late.dcm").touch()

        restore = "restore", kept, "--data-dir", tmp_path / "node"
        restored = command(*restore, env=new_env)

        assert "intact audit log" in restored.stdout
        assert restored.stderr == ""
        assert len(list(tmp_path.glob("node/spool/images/*"))) == len(images)
        assert "exists" in command(*restore, env=new_env).stderr
        with (
            servers.storescp(tmp_path / "pacs", port) as stored,
            servers.node(tmp_path, *flags, env=new_env) as node,
        ):
            wait_for(lambda: "backup reconcile" in (node.study(images[0].StudyInstanceUID).reason or ""))
            assert "refuses C-FIND" in node.command("backup", "reconcile", *flags[:2]).stderr
            assert stored() == []
            assert node.command("backup", "resume", "--yes").returncode == 0
            node.wait_for_state(images[0].StudyInstanceUID, "delivered")
            [report] = of_kind(stored(), "SR")
            assert cited(report) == {image.SOPInstanceUID for image in images}
            assert node.command("audit", "verify").returncode == 0


def test_a_folder_without_a_backup_is_named(tmp_path):
    refused = command("restore", tmp_path, "--data-dir", tmp_path / "node")
    assert "has no ledger.sqlite" in refused.stderr
    assert not (tmp_path / "node").exists()
