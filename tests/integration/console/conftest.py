import json
import shutil

import pytest

from tests.support import servers
from tests.support.consoles import Console, chromium, clinic_studies
from tests.support.programs import free_port, wait_for
from tests.support.studies import send
from training.demo.command import BUNDLES


@pytest.fixture(scope="session")
def clinic(tmp_path_factory):
    """The folder of a real node that has dealt with a few studies, and each study's number by its name."""
    folder, studies = tmp_path_factory.mktemp("clinic"), clinic_studies()
    # Unlike the reference, the demo's bundle suggests biopsy sites.
    bundles = {"SCOPENODE_BUNDLES": json.dumps({"colposcopy": str(BUNDLES / "colposcopy")})}
    with servers.node(folder, "--destination", f"PACS@127.0.0.1:{free_port()}", env=bundles) as node:
        for images in studies.values():
            send(node.port, images)
        uids = {name: images[0].StudyInstanceUID for name, images in studies.items()}
        wait_for(lambda: all(node.study(uid).state in ("kept", "held") for uid in uids.values()), 180)
        numbers = {name: node.study(uid).id for name, uid in uids.items()}
    return node.data_dir, numbers


@pytest.fixture
def console(clinic, tmp_path):
    """On a copy of that folder, with no worker: a study that is reopened stays so."""
    shutil.copytree(clinic[0], tmp_path / "node")
    with Console(tmp_path / "node", clinic[1]) as console:
        yield console


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser
