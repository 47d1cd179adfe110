"""Nothing in Orthanc is missed: by `pull`, by catching up, or by its Lua script."""

import json
import math
import threading
from contextlib import contextmanager
from datetime import datetime
from itertools import count

import pytest
from pydicom import uid
from pynetdicom import evt

from dicom_node.console.metrics import Metrics
from dicom_node.imaging.headers import dataset
from dicom_node.ledger import node_status
from dicom_node.ledger.studies import actions, erasure, gaps
from dicom_node.ledger.tables import Image, Study
from dicom_node.network.catch_up import CatchUpTask
from dicom_node.network.scp.server import Receiver
from tests.support import servers
from tests.support.mock_peers import dimse_peer
from tests.support.programs import ROOT, free_port, wait_for
from tests.support.stepped import SteppedNode, changed, on_network, small_study

_modalities = count()


def modalities(port):
    return {"DicomModalities": {"scopenode": {"AET": "SCOPENODE", "Host": "127.0.0.1", "Port": port}}}


@pytest.fixture(scope="module")
def node_port():
    return free_port()


@pytest.fixture(scope="module")
def pacs(tmp_path_factory, node_port):
    plugins = ["/usr/share/orthanc/plugins/libOrthancDicomWeb.so"]
    folder = tmp_path_factory.mktemp("pacs")
    with servers.orthanc(folder, DicomAet="PACS", Plugins=plugins, **modalities(node_port)) as server:
        yield server


@pytest.fixture
def today():
    """The attributes of a study of today, which no other test's search finds."""
    return {"StudyDate": f"{datetime.now().astimezone():%Y%m%d}", "Modality": f"M{next(_modalities)}"}


@contextmanager
def receiving(node):
    receiver = Receiver(node.ingest)
    receiver.start()
    try:
        yield
    finally:
        receiver.stop()


def address(pacs, protocol="get"):
    if protocol == "web":
        return {"url": f"http://127.0.0.1:{pacs.http_port}/dicom-web"}
    return {"port": pacs.port, "retrieve": protocol}


def catching_up(folder, pacs, today, protocol="get", **settings):
    window = {"catch_up_days": 2, "catch_up_modalities": [today["Modality"]]}
    node = SteppedNode(folder, on_network(**address(pacs, protocol), **window, results=["SR"]), **settings)
    [client] = node.clients.values()
    return node, CatchUpTask(client, node.ingest, threading.Event())


def held_by(node):
    return {each for (each,) in node.rows(Image.sop_instance_uid)}


def uids(images):
    return {each.SOPInstanceUID for each in images}


def other_object(image, sop_class, **attributes):
    [other] = changed([image], SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid(), **attributes)
    del other.PixelData
    return other


@pytest.mark.parametrize("protocol", ["get", "move", "web"])
def test_pull_fetches_the_images_of_a_study_that_holds_other_objects(
    tmp_path, pacs, node_port, scopenode, monkeypatch, protocol
):
    images = small_study(AccessionNumber=f"MIXED-{protocol}")
    pdf = other_object(
        images[0], uid.EncapsulatedPDFStorage, Modality="DOC", SeriesInstanceUID=uid.generate_uid()
    )
    pacs.upload([pdf, other_object(images[0], uid.RawDataStorage), *images])
    earlier = SteppedNode(tmp_path / "earlier", on_network(port=pacs.port))
    earlier.run(images)
    assert earlier.state() == "delivered"
    source = on_network(**address(pacs, protocol))
    node = SteppedNode(tmp_path / "node", source, port=node_port)
    monkeypatch.setenv("SCOPENODE_DESTINATIONS", json.dumps([source.settings]))

    with receiving(node):
        pulled = scopenode("pull", "--accession", images[0].AccessionNumber, "--data-dir", node.data_dir)

    assert pulled.exit_code == 0, pulled.output
    assert (held_by(node), node.details("object.ignored")) == (uids(images), [])


@pytest.mark.filterwarnings("ignore:.*VR UI")
def test_a_study_uid_of_68_characters_is_analysed_and_copied(tmp_path, pacs, today):
    images = small_study(1, StudyInstanceUID="1.2." + "3" * 64, **today)
    filed = pacs.upload(images)
    node, catch_up = catching_up(tmp_path, pacs, today)
    node.start(on_network(port=pacs.port))
    catch_up()
    node.run()
    assert [each.StudyInstanceUID for each in pacs.instances(filed)] == [images[0].StudyInstanceUID] * 4
    assert "image.stored" in node.actions()


@pytest.mark.parametrize("protocol", ["get", "move", "web"])
def test_the_node_fetches_missing_studies_and_images_once(tmp_path, pacs, node_port, today, protocol):
    missing = small_study(**today)
    partial = small_study(3, **today)
    too_old = small_study(1, **today | {"StudyDate": "20200101"})
    for images in missing, partial, too_old:
        pacs.upload(images)
    node, catch_up = catching_up(tmp_path, pacs, today, protocol, port=node_port)
    node.run(partial[:1])

    with receiving(node):
        catch_up()
        node.run()
        catch_up()

    assert held_by(node) == uids(missing + partial)
    assert node.rows(Study.state, Study.bulk) == [("delivered", False), ("delivered", True)]
    assert [each["images"] for each in node.details("fetch.succeeded")] == [2, 2]
    assert node.details("image.duplicate") == node.details("object.ignored") == []
    assert len(catch_up.complete) == 2


def test_a_node_catches_up_when_it_starts_and_on_its_schedule(tmp_path, pacs, today):
    window = {"catch_up_days": 1, "catch_up_minutes": 0.01, "catch_up_modalities": [today["Modality"]]}
    destination = on_network(port=pacs.port, **window).settings
    pacs.upload(before := small_study(1, **today))
    # With a broker named, the node starts no worker of its own, and none is needed.
    env = {
        "SCOPENODE_DESTINATIONS": json.dumps([destination]),
        "SCOPENODE_BROKER_URL": f"redis://127.0.0.1:{free_port()}",
    }
    with servers.node(tmp_path, env=env) as node:
        wait_for(lambda: node.study(before[0].StudyInstanceUID))
        pacs.upload(later := small_study(1, **today))
        assert wait_for(lambda: node.study(later[0].StudyInstanceUID)).bulk


@pytest.mark.parametrize("fate", ["erased", "discarded", "expired", "purged", "ignored", "restored"])
def test_the_node_fetches_nothing_that_is_gone_on_purpose(tmp_path, pacs, today, fate):
    images = small_study(StudyDescription=fate, **today)
    pacs.upload(images)
    rules = [
        {"when": {"StudyDescription": "ignored"}, "pipeline": "ignore"},
        {"when": {"StudyDescription": "expired"}, "pipeline": "hold"},
    ]
    node, catch_up = catching_up(tmp_path, pacs, today, rules=rules)
    node.run(images if fate == "ignored" else images[:1])
    if fate == "erased":
        erasure.erase(node.ledger, node.spool, images[0].PatientID, None, "Asked for", "test")
    elif fate == "discarded":
        node.act(actions.discard, spool=node.spool)
    elif fate == "restored":
        with node.ledger.write() as session:
            node_status.read(session).restore = "waiting"
    else:
        node.pass_days(91)
    before = node.files(), node.details("object.ignored")

    catch_up()

    assert (node.files(), node.details("object.ignored")) == before
    assert node.details("fetch.succeeded") == node.details("fetch.failed") == []


def test_a_hopeless_study_is_given_up_and_holds_up_no_other(tmp_path, pacs, today, monkeypatch):
    monkeypatch.setattr(gaps, "MAX_FETCHES", 2)
    too_deep = dataset()
    for _ in range(40):
        too_deep = dataset(ContentSequence=[too_deep])
    pacs.upload(small_study(1, AcquisitionContextSequence=[too_deep], **today))
    pacs.upload(sound := small_study(1, **today))
    node, catch_up = catching_up(tmp_path, pacs, today)
    for _ in range(4):
        catch_up()
    assert (held_by(node), len(node.details("fetch.failed"))) == (uids(sound), 2)


def test_metrics_show_the_last_arrival_and_the_turnaround(tmp_path, pacs, today):
    def gauge(name):
        [found] = (
            each for each in Metrics(node.ledger, node.settings, list).collect() if each.name.endswith(name)
        )
        return {next(iter(each.labels.values())): each.value for each in found.samples}

    pacs.upload(small_study(1, **today))
    node, catch_up = catching_up(tmp_path, pacs, today)
    catch_up()
    node.run()
    assert math.isnan(gauge("turnaround_seconds")["100"])
    assert gauge("recent_events")["fetch.succeeded"] == 1
    ages = gauge("received_age_seconds")
    assert ages["bulk"] < ages["live"]

    node.run(small_study(1))
    turnaround = gauge("turnaround_seconds")
    ages = gauge("received_age_seconds")
    assert ages["live"] < ages["bulk"]
    assert turnaround["50"] == turnaround["100"] > 0
    node.act(actions.resend, 2)
    node.run()
    assert gauge("turnaround_seconds") == turnaround


def test_the_lua_script_outlasts_a_node_that_is_down_and_a_restart_of_orthanc(tmp_path):
    port = free_port()
    options = modalities(port) | {
        "LuaScripts": [str(ROOT / "deploy/orthanc.lua")],
        "SaveJobs": False,
        "StableAge": 1,
    }
    before_restart = small_study(12)
    [refused] = small_study(1)
    after_restart = small_study()
    received = []

    def store(event):
        if (instance := event.request.AffectedSOPInstanceUID) == refused.SOPInstanceUID:
            return 0xC000
        received.append(instance)
        return 0

    def marked():
        return sum("11112" in pacs.call(f"/instances/{each}/metadata") for each in pacs.call("/instances"))

    with servers.orthanc(tmp_path, **options) as pacs:
        for images in [refused], before_restart, small_study(1, Modality="CT"):
            pacs.upload(images)
        wait_for(lambda: marked() == 13)
    with servers.orthanc(tmp_path, **options) as pacs:
        pacs.upload(after_restart)
        wait_for(lambda: any(job["State"] == "Failure" for job in pacs.call("/jobs?expand")))
        with dimse_peer((evt.EVT_C_STORE, store), port=port):
            pacs.upload(small_study(1, Modality="CT"))
            wait_for(lambda: set(received) == uids(before_restart + after_restart) and marked() == 1)
