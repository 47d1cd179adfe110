"""`scopenode init` and `doctor`, before any node has run."""

import re

from dicom_node.settings import Settings
from tests.support import servers
from tests.support.programs import free_port


def test_init_writes_settings_that_doctor_passes_once_the_pacs_is_there(scopenode, tmp_path):
    file, port = tmp_path / "scopenode.toml", free_port()
    assert (
        scopenode("init", file, "--destination", f'P"S@127.0.0.1:{port}', "--allow-research").exit_code == 0
    )
    assert "exists" in scopenode("init", file).stderr
    settings = Settings.load(file)
    assert (settings.host, settings.destinations[0].ae_title) == ("127.0.0.1", 'P"S')

    assert "check its host and port" in scopenode("doctor", "--config", file).stdout
    with servers.storescp(tmp_path / "pacs", port):
        assert scopenode("doctor", "--config", file).exit_code == 0
    assert not settings.data_dir.exists()


def test_every_example_in_the_written_settings_is_valid(scopenode, tmp_path):
    scopenode("init", file := tmp_path / "scopenode.toml")
    assert "No peer is named" in scopenode("doctor", "--config", file).stdout
    file.write_text(re.sub(r"(?m)^# (\[\[?\w+\]\]?$|\w+ = )", r"\1", file.read_text()))
    settings = Settings.load(file)
    assert (len(settings.destinations), len(settings.rules), settings.tls.key) == (
        2,
        1,
        tmp_path / "node.key",
    )


def test_doctor_names_a_missing_database_and_bundle(scopenode, tmp_path, monkeypatch):
    monkeypatch.setenv("SCOPENODE_BUNDLES", f'{{"uc": "{tmp_path}"}}')
    assert "Copy the whole bundle again" in scopenode("doctor", "--data-dir", tmp_path).stdout
    monkeypatch.setenv("SCOPENODE_DATABASE_URL", f"postgresql://node:secret@127.0.0.1:{free_port()}/node")
    said = scopenode("doctor", "--data-dir", tmp_path).output
    assert "Cannot open the database" in said
    assert "secret" not in said
