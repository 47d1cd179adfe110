"""The product as a new user gets it."""

import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from itertools import takewhile

import httpx
import pytest
from PIL import Image

from tests.support.programs import BIN, ROOT, run
from tests.support.studies import picture, save, study


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files that git would hand a user, with any uncommitted changes."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT, check=True).stdout.splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for step in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m."],
    ):
        run("git", *step, cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_runs_the_demo(origin, repository, tmp_path):
    source = f"git+file://{repository}"
    if origin == "wheel":
        run(BIN / "pip", "wheel", "--no-deps", "-w", tmp_path, repository, check=True)
        [source] = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv", check=True)
    run(BIN / "pip", "--python", tmp_path / "venv/bin/python", "install", "--no-deps", source, check=True)
    # Lends it the libraries but not the checkout, since .pth files in a lent folder are ignored.
    [packages] = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))

    demo = run(tmp_path / "venv/bin/scopenode", "demo", cwd=tmp_path)

    assert demo.returncode == 0, demo.stderr
    for sentence in (
        "Active inflammation seen, Mayo endoscopic subscore 2. Montreal extent E2",
        "Probability of LSIL or worse: ",
        "Acetowhite area outlined in 1 of 1",
        "Iodine-negative area outlined in 1 of 1",
        "at 4 o'clock",
    ):
        assert sentence in demo.stdout
    assert demo.stdout.count("answers only for those") == 2
    overlays = [line.strip() for line in demo.stdout.splitlines() if line.endswith(".png")]
    assert len(overlays) == 4
    assert all((tmp_path / overlay).is_file() for overlay in overlays)
    assert (packages / "dicom_node/console/templates/base.html").is_file()
    assert "/welcome#" in demo.stdout
    assert "scopenode serve --data-dir scopenode-demo/node" in demo.stdout
    assert str(packages) in run(tmp_path / "venv/bin/scopenode", "models", "list", cwd=tmp_path).stdout


@pytest.mark.slow
def test_the_demo_takes_the_users_pictures_and_keeps_its_console_up_at_a_terminal(tmp_path):
    Image.fromarray(picture("uc", True).pixels).convert("RGBA").save(tmp_path / "mine.PNG")
    assert "--as uc" in run(BIN / "scopenode", "demo", "--images", tmp_path).stderr
    screen, terminal = pty.openpty()
    command = [BIN / "scopenode", "demo", "--images", tmp_path, "--as", "uc"]
    with (
        subprocess.Popen(command, cwd=tmp_path, stdin=terminal, stdout=terminal) as demo,
        os.fdopen(screen) as lines,
    ):
        try:
            os.close(terminal)
            shown = "".join(takewhile(lambda line: "Ctrl+C" not in line, lines))
            assert "fewer than 3 different views" in shown
            url, code = re.search(r"(http\S+)/welcome#(\w+)", shown).groups()
            with httpx.Client(base_url=url, headers={"X-CSRF-Token": "none"}, trust_env=False) as browser:
                browser.post("/api/login/link", json={"code": code}).raise_for_status()
                assert "fewer than 3 different views" in browser.get("/").text
        finally:
            demo.send_signal(signal.SIGINT)
        assert demo.wait(60) == 0


@pytest.mark.parametrize(
    "command", ["serve", "status", "audit", "analyze", "train", "dataset", "demo", "models", "users"]
)
def test_no_command_imports_torch_before_it_needs_a_model(command):
    imports = run(
        sys.executable, "-X", "importtime", "-m", "dicom_node", command, "--help", check=True
    ).stderr
    assert "click" in imports
    assert "torch" not in imports


def test_the_node_does_without_pydicoms_dictionaries_of_codes():
    modules = "import dicom_node.server.node, dicom_node.console.server"
    imports = run(sys.executable, "-X", "importtime", "-c", modules, check=True).stderr
    assert "pydicom" in imports
    assert "pydicom.sr" not in imports


def test_a_command_that_loads_torch_ends_without_a_librarys_complaints(tmp_path):
    save(study(positives=[True]), tmp_path / "study")
    analysed = run(
        BIN / "scopenode", "analyze", tmp_path / "study", "--out", tmp_path / "results", check=True
    )
    assert analysed.stderr == ""
