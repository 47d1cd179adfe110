"""The conformance statement and the Orthanc guide say what the node does."""

import json
import re
import shlex

import pytest
from pydicom.uid import UID

from dicom_node import IMPLEMENTATION_UID
from dicom_node.imaging import frames, headers, image_file, samples
from dicom_node.network import commitment, multipart
from dicom_node.network.clients import association, dimse
from dicom_node.network.scp import server
from dicom_node.results.encoder import FORMATS
from dicom_node.settings import Settings
from dicom_node.settings.peers import Destination
from tests.support import servers
from tests.support.programs import BIN, ROOT, background, free_port, run, wait_for
from tests.support.studies import of_kind, study


def table(heading, page="conformance.md"):
    section = (ROOT / "docs" / page).read_text().split(f"# {heading}\n")[1].split("\n#")[0]
    return [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]


def named(uids):
    return sorted([UID(each).name, each] for each in uids)


def test_the_tables_match_the_code():
    defaults = Settings()
    titles = ", ".join([defaults.ae_title, *defaults.pipeline_ae_titles])
    assert [row[1] for row in table("DICOM conformance statement")] == [
        IMPLEMENTATION_UID,
        titles,
        str(defaults.port),
    ]
    assert sorted(table("Images analysed")) == named(headers.IMAGE_CLASSES)
    assert sorted(table("Transfer syntaxes decoded")) == named(image_file.TRANSFER_SYNTAXES)
    assert table("Objects created") == [
        [each.name, each, syntax.name] for _, each, syntax in FORMATS.values()
    ]
    services = [
        dimse.VERIFICATION,
        commitment.PUSH_MODEL,
        dimse.FIND,
        dimse.MOVE,
        dimse.GET,
    ]
    assert sorted(row[:2] for row in table("Other services")) == named(services)
    assert [int(row[1].replace(",", "")) for row in table("Limits")] == [
        server.MAX_ASSOCIATIONS,
        server.MAX_SILENT_CONNECTIONS,
        association.MAX_PDU_BYTES,
        image_file.MAX_BYTES,
        image_file.MAX_HEADER_BYTES,
        image_file.MAX_DEFLATED_BYTES,
        multipart.MAX_PARTS,
        samples.MAX_PIXELS,
        frames.MAX_FRAME_BYTES,
        headers.MAX_FRAMES,
    ]
    documented = {name for row in table("Peers", "connecting.md") for name in re.findall(r"`(\w+)`", row[0])}
    assert documented == Destination.model_fields.keys()


@pytest.mark.slow
def test_the_orthanc_guide_works_as_written(tmp_path):
    port = free_port()
    added = json.loads(
        re.sub(r"(?m)^//.*", "", (ROOT / "deploy/orthanc.json").read_text()).replace("11112", str(port))
    )
    env = {
        "SCOPENODE_PORT": str(port),
        "SCOPENODE_HTTP_PORT": str(free_port()),
        "SCOPENODE_QUIET_PERIOD": "1",
    }
    guide = (ROOT / "docs/connecting.md").read_text().split("```sh")[1].split("```")[0]
    with servers.orthanc(tmp_path / "pacs", **added, LuaScripts=[str(ROOT / "deploy/orthanc.lua")]) as pacs:
        *steps, serve = (
            shlex.split(line) for line in guide.replace("4242", str(pacs.port)).strip().splitlines()
        )
        for program, *arguments in steps:
            run(BIN / program, *arguments, env=env, cwd=tmp_path, check=True)
        with background(BIN / serve[0], *serve[1:], log=(log := tmp_path / "log"), env=env, cwd=tmp_path):
            wait_for(lambda: "Listening" in log.read_text())
            filed = pacs.upload(study())
            wait_for(lambda: "is delivered" in log.read_text())
            assert len(of_kind(pacs.instances(filed), "SR")) == 1
