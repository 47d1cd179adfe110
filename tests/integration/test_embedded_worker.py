"""What the node hands to its own worker, and how it ends it."""

import os
import re

import pytest

from dicom_node.errors import UserError
from dicom_node.server import embedded_worker, node
from dicom_node.server.child_process import ChildProcess
from dicom_node.settings import Settings
from tests.support.programs import ROOT, children, free_port, has_ended, wait_for


def test_the_worker_gets_each_setting_that_it_reads(tmp_path, monkeypatch):
    sources = "".join(path.read_text() for path in (ROOT / "workers").glob("*.py"))
    read = set(re.findall(r"settings\.(\w+)", sources)) & Settings.model_fields.keys()
    assert read - {"broker_url"} <= embedded_worker.WORKER_SETTINGS

    laboratory = {"sample_days": 0, "cytology": {"Pap IIID1": "LSIL"}, "zone": {"T3": 3}}
    settings = Settings(data_dir=tmp_path, quiet_period=2.5, laboratory=laboratory)
    monkeypatch.setattr(os, "environ", embedded_worker.EmbeddedWorker(settings, None).environment)
    assert Settings.load() == settings


def test_a_missing_gpu_stops_the_node_before_it_takes_an_image(tmp_path, monkeypatch):
    def refuse(_):
        raise UserError("no GPU")

    monkeypatch.setattr(embedded_worker, "_check_device", refuse)
    monkeypatch.delattr(node, "Receiver")
    settings = Settings(data_dir=tmp_path, port=free_port(), http_port=free_port(), device="cuda")
    with pytest.raises(UserError, match="no GPU"), node.running(settings, None):
        pass


def test_a_childs_own_children_end_with_it(tmp_path):
    (tmp_path / "parent.py").write_text("import subprocess\nsubprocess.run(['sleep', '600'])")
    child = ChildProcess("parent", environment=os.environ | {"PYTHONPATH": str(tmp_path)})
    [grandchild] = wait_for(lambda: children(child.process.pid))

    child.stop(seconds=10)

    wait_for(lambda: has_ended(grandchild))
