from pathlib import Path

import pytest

from dicom_node.errors import UserError
from dicom_node.settings import Settings
from tests.support.programs import BIN, ROOT, free_port, run


def test_flags_override_variables_which_override_the_file(tmp_path, monkeypatch):
    config = tmp_path / "scopenode.toml"
    config.write_text('port = 1\nhttp_port = 1\nquiet_period = 1\ndata_dir = "data"', encoding="utf-8-sig")
    monkeypatch.setenv("SCOPENODE_PORT", "2")
    monkeypatch.setenv("SCOPENODE_HTTP_PORT", "2")
    monkeypatch.setenv("SCOPENODE_SPOOL_DIR", "spool")
    settings = Settings.load(config, port=3, host=None)
    assert (settings.port, settings.http_port, settings.quiet_period, settings.host) == (3, 2, 1, "127.0.0.1")
    assert (settings.data_dir, settings.spool) == (tmp_path / "data", Path.cwd() / "spool")


def test_a_file_that_this_user_cannot_read_is_named(tmp_path, monkeypatch):
    def refuse(*_, **__):  # Root reads any file, whatever its mode.
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Path, "read_text", refuse)
    with pytest.raises(
        UserError, match=r"Cannot read .*node\.toml: Permission denied\. Run this as its owner"
    ):
        Settings.load(tmp_path / "node.toml")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"client_id": "node"}, "OAuth also needs token_url and client_secret"),
        (
            {
                "token_url": "https://login.example",
                "client_id": "a",
                "client_secret": "hunter2",
                "token": "b",
            },
            "not go with",
        ),
        ({"proxy": "me:hunter2@proxy.example"}, "proxy"),
    ],
)
def test_bad_dicomweb_settings_are_named_without_their_secrets(options, message):
    with pytest.raises(UserError, match=message) as raised:
        Settings.load(destinations=[{"ae_title": "WEB", "url": "https://pacs.example", **options}])
    assert "hunter2" not in str(raised.value)


def test_a_no_break_space_is_named(tmp_path):
    (tmp_path / "node.toml").write_text("port =\N{NO-BREAK SPACE}104")
    with pytest.raises(UserError, match=r"line 1, column 7.*no-break spaces"):
        Settings.load(tmp_path / "node.toml")


def test_the_example_file_is_valid():
    assert Settings.load(ROOT / "deploy/scopenode.toml").destinations[0].ae_title == "ORTHANC"


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("prot = 104", "prot: no such name"),
        ("port = 70000", "port: Input should be less than or equal to 65535"),
        ('device = "gpu"', 'device: write "auto", "cpu"'),
        ('device = "cuda:99"', 'device is "cuda:99"'),
        ("port = ", "is not valid TOML"),
        ("quiet_period = nan", "quiet_period"),
        ('ae_title = "SEVENTEEN_LETTERS"', "1 to 16 ASCII characters"),
        ('[[destinations]]\nae_title = "PACS"\nhost = "pacs"', "destinations #1: give its host and port"),
        ('[[rules]]\nwhen = {Indication = "colitis"}\npipeline = "uc"', "Indication is not a DICOM keyword"),
        ('database_url = "mysql://me:hunter2@db/x"', "database_url"),
        ('database_url = "postgresql://me:hunter2@127.0.0.1:1/x"', "Cannot open the database"),
        ('[bundles]\nuc = "nowhere"', "nowhere/card.json: No such file"),
        ('data_dir = "/dev/null/data"', "/dev/null/data: Not a directory"),
    ],
)
def test_bad_settings_are_named(toml, message, tmp_path):
    (tmp_path / "bad.toml").write_text(f"http_port = {free_port()}\n{toml}")
    ports = [] if toml.startswith("port") else ["--port", free_port()]
    serve = run(BIN / "scopenode", "serve", "--config", "bad.toml", *ports, cwd=tmp_path)
    assert serve.returncode == 1
    assert message in serve.stderr
    assert "Traceback" not in serve.stderr
    assert "hunter2" not in serve.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--destination", "pacs:104"], "AE@HOST:PORT"), (["--allow-research"], "needs --destination")],
)
def test_bad_flags_are_named(scopenode, flags, message):
    assert message in scopenode("serve", *flags).stderr


def test_a_misspelt_variable_is_pointed_out(monkeypatch, capsys):
    monkeypatch.setenv("SCOPENODE_QUIET", "5")
    Settings.load()
    assert "SCOPENODE_QUIET is not a setting" in capsys.readouterr().err
