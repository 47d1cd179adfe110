"""`scopenode init` and `doctor`, before any node has run."""

import json
import re
import socket
import stat

import pytest

from dicom_node.settings import Settings
from tests.support import servers
from tests.support.programs import ROOT, free_port


def test_init_writes_settings_that_doctor_passes_once_the_pacs_is_there(scopenode, tmp_path):
    file, port = tmp_path / "scopenode.toml", free_port()
    assert (
        scopenode("init", file, "--destination", f'P"S@127.0.0.1:{port}', "--allow-research").exit_code == 0
    )
    assert "exists" in scopenode("init", file).stderr
    settings = Settings.load(file)
    assert (settings.host, settings.destinations[0].ae_title) == ("127.0.0.1", 'P"S')

    assert "check its host and port" in scopenode("doctor", "--no-inference", "--config", file).stdout
    with servers.storescp(tmp_path / "pacs", port):
        assert scopenode("doctor", "--no-inference", "--config", file).exit_code == 0
    assert not settings.data_dir.exists()


def test_every_example_in_the_written_settings_is_valid(scopenode, tmp_path):
    scopenode("init", file := tmp_path / "scopenode.toml")
    assert "No peer is named" in scopenode("doctor", "--no-inference", "--config", file).stdout
    file.write_text(re.sub(r"(?m)^# (\[\[?\w+\]\]?$|\w+ = )", r"\1", file.read_text()))
    settings = Settings.load(file)
    assert (len(settings.destinations), len(settings.rules), settings.tls.key) == (
        3,
        1,
        tmp_path / "node.key",
    )


def test_doctor_names_a_missing_database_and_bundle(scopenode, tmp_path, monkeypatch):
    monkeypatch.setenv("SCOPENODE_BUNDLES", f'{{"uc": "{tmp_path}"}}')
    assert (
        "Copy the whole bundle again" in scopenode("doctor", "--no-inference", "--data-dir", tmp_path).stdout
    )
    monkeypatch.setenv("SCOPENODE_DATABASE_URL", f"postgresql://node:secret@127.0.0.1:{free_port()}/node")
    said = scopenode("doctor", "--no-inference", "--data-dir", tmp_path).output
    assert "Cannot open the database" in said
    assert "secret" not in said


def orthanc_modality(folder):
    configuration = re.sub(r"(?m)^//.*", "", (folder / "orthanc.json").read_text())
    return json.loads(configuration)["DicomModalities"]["scopenode"]


@pytest.mark.parametrize(
    ("pacs", "node"),
    [("localhost", "127.0.0.1"), ("[::1]", "127.0.0.1"), ("192.0.2.5", socket.gethostname())],
)
def test_init_tells_orthanc_where_the_node_is_in_files_that_it_can_read(scopenode, tmp_path, pacs, node):
    folder = tmp_path / "orthanc"
    scopenode("init", tmp_path / "node.toml", "--destination", f"ORTHANC@{pacs}:4242", "--orthanc", folder)
    assert orthanc_modality(folder) == {"AET": "SCOPENODE", "Host": node, "Port": 11112}
    assert (folder / "orthanc.lua").read_text() == (ROOT / "deploy/orthanc.lua").read_text()
    assert all(path.stat().st_mode & stat.S_IROTH for path in (folder, *folder.iterdir()))
    assert not (tmp_path / "node.toml").stat().st_mode & stat.S_IROTH


def test_init_writes_orthancs_files_for_existing_settings_and_overwrites_nothing(scopenode, tmp_path):
    file = tmp_path / "node.toml"
    settings = "ae_title = 'AI \"11112\"'\nport = 104\n"
    file.write_text(settings)
    assert scopenode("init", file, "--orthanc", tmp_path).exit_code == 0
    assert orthanc_modality(tmp_path) == {"AET": 'AI "11112"', "Host": "127.0.0.1", "Port": 104}

    (tmp_path / "orthanc.json").unlink()
    (tmp_path / "orthanc.lua").write_text("-- edited")
    assert "orthanc.lua exists" in scopenode("init", tmp_path / "other.toml", "--orthanc", tmp_path).stderr
    assert "node.toml exists" in scopenode("init", file, "--allow-research", "--orthanc", tmp_path).stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "node.toml": settings,
        "orthanc.lua": "-- edited",
    }
