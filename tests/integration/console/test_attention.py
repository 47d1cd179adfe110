"""The console shows what has gone wrong on a node: a PACS that is down, two patients, a damaged bundle."""

import pytest

from dicom_node.ledger.registry import bundle_store
from dicom_node.ledger.studies import actions, erasure
from models.card import WEIGHTS_FILE, Bundle
from tests.support.consoles import Console
from tests.support.sites import variant
from tests.support.stepped import OTHER_PATIENT, Pacs, SteppedNode, changed, small_study
from tests.support.studies import uncompressed


@pytest.fixture
def node(tmp_path):
    return SteppedNode(tmp_path / "node", Pacs("PACS"))


@pytest.fixture
def client(node):
    with Console(node.data_dir, destinations=[node.pacs["PACS"].settings]) as console:
        yield console.program("administrator")


def found(client, **search):
    return [study["id"] for study in client.get("/api/studies", params=search).json()["studies"]]


def test_a_pacs_that_is_down_or_lacks_a_withdrawal_raises_a_banner(node, client):
    pacs = node.pacs["PACS"]
    node.run(small_study(1))
    assert found(client, state="attention") == client.get("/api/health").json()["warnings"] == []
    pacs.is_up = False
    node.run(small_study(1))
    assert found(client, state="attention") == [2]
    assert "Results are not reaching PACS: it is down." in client.get("/devices").text
    client.post("/api/studies/1/retract", json={"reason": "Wrong patient"}).raise_for_status()
    node.deliver()
    page = client.get("/?state=attention").text
    for words in "PACS has not got a withdrawal", "Withdrawal not delivered", "Not delivered":
        assert words in page
    pacs.is_up = True
    node.deliver()
    assert found(client, state="attention") == client.get("/api/health").json()["warnings"] == []


def test_both_patients_of_a_study_are_shown_and_found_until_one_is_erased(node, client):
    first, second = small_study(
        2, PatientName="O'Brien^Søren", SpecificCharacterSet="ISO_IR 192", StudyDate="20200102"
    )
    node.run([first, *changed([second], **OTHER_PATIENT, StudyDate="20210304")])
    assert [each["image_ids"] for each in client.get("/api/studies/1").json()["identities"]] == [[1], [2]]
    assert "/api/images/2/frames/1?size=small" in client.get("/studies/1").text
    node.act(actions.route, pipeline="uc", keep="corrected")
    for typed in "O\u2019Brien", "obrien soren", "id-778899", "xyzzy":
        assert found(client, q=typed) == [1]
    assert found(client, q="obrien yolanda") == found(client, examined="2020-01-02") == []
    assert found(client, examined="2021-03-04") == [1]

    erasure.erase(node.ledger, node.spool, "ID-778899", None, "Request", "test")
    stored = b"".join(file.read_bytes() for file in node.data_dir.glob("scopenode.db*"))
    assert found(client, q="obrien") == []
    assert not any(trace in stored for trace in (b"obrien", b"id-778899", b"2020-01-02"))


def test_a_stale_roll_back_and_a_damaged_bundle_are_refused(node, client, scopenode, tmp_path):
    def active():
        return next(each for each in client.get("/api/models").json() if each["card"]["pipeline"] == "uc")

    checksums = []
    for version in "12":
        folder = variant(tmp_path / version, version=version)
        scopenode("models", "install", folder, "--data-dir", node.data_dir)
        checksums.append(Bundle.open(folder).checksum)
        client.post(f"/api/models/{checksums[-1]}/activate").raise_for_status()
    roll_back = f"/api/pipelines/uc/roll-back?etag={active()['etag']}"
    assert roll_back in client.get("/models").text
    assert [client.post(roll_back).status_code for _ in range(2)] == [200, 409]

    (bundle_store.folder(node.spool.root, checksums[1]) / WEIGHTS_FILE).write_bytes(b"damaged")
    for action in "activate", "shadow":
        assert "do not match" in client.post(f"/api/models/{checksums[1]}/{action}").text
    assert active()["checksum"] == checksums[0]


def test_a_frame_of_a_clip_shows_its_time(node, client):
    [clip] = small_study(1)
    uncompressed(clip, [clip.pixel_array] * 3).FrameTime = "40000.5"
    node.run([clip])
    assert [each["seconds"] for each in client.get("/api/studies/1").json()["frames"]] == [0, 40.0005, 80.001]
    assert "<span>1:20</span>" in client.get("/studies/1").text
