"""`scopenode serve` as its peers and its administrator meet it."""

import json
import os
import resource
import signal
import socket
import struct
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from pydicom import uid as uids
from pynetdicom import AllStoragePresentationContexts, build_context, evt
from pynetdicom.dimse_messages import C_STORE_RQ
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.dsutils import encode

from dicom_node.imaging.headers import dataset
from dicom_node.network import commitment
from dicom_node.network.clients.association import application_entity
from tests.support import servers
from tests.support.clips import as_clip
from tests.support.programs import (
    BIN,
    embedded_worker,
    free_port,
    memory_kib,
    program,
    receiving_processes,
    run,
    wait_for,
)
from tests.support.studies import (
    associate,
    cited,
    encoded,
    of_kind,
    picture,
    report_text,
    save,
    send,
    study,
    uncompressed,
)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("site"), free_port()
    flags = ["--destination", f"PACS@localhost:{port}", "--allow-research"]
    with servers.storescp(folder / "pacs", port) as stored, servers.node(folder, *flags) as node:

        def results(images):
            node.wait_for_state(images[0].StudyInstanceUID, "delivered")
            return [each for each in stored() if each.StudyInstanceUID == images[0].StudyInstanceUID]

        yield node, results


def echo(node, calling, called):
    return run(program("echoscu"), "-aet", calling, "-aec", called, "127.0.0.1", node.port)


def worker_of(node):
    return embedded_worker(node.process.pid)


def test_only_configured_peers_that_call_this_node_are_answered(site):
    node, _ = site
    assert echo(node, "PACS", "SCOPENODE").returncode == 0
    assert "Calling AE Title Not Recognized" in echo(node, "STRANGER", "SCOPENODE").stderr
    assert "Called AE Title Not Recognized" in echo(node, "PACS", "OTHER").stderr
    assert associate(node.port, study(), bind_address=("127.0.0.2", 0)).is_rejected
    assert node.command("audit", "show").stdout.count("association.refused") == 3
    assert "Add it to senders" in node.log.read_text()


def test_dcmtk_sends_each_image_class_among_other_objects(site, tmp_path):
    node, results = site
    *images, document = study(positives=[True] * 4)
    images[1].SOPClassUID = uids.VLPhotographicImageStorage
    uncompressed(images[2], picture("uc", True).pixels).SOPClassUID = uids.SecondaryCaptureImageStorage
    uncompressed(document, picture("uc", True).pixels).SOPClassUID = uids.EncapsulatedPDFStorage
    files = save([*images, document], tmp_path)

    sent = run(
        program("storescu"), "-R", "-xy", "-aet", "PACS", "-aec", "SCOPENODE", "127.0.0.1", node.port, *files
    )

    assert sent.returncode == 0
    [report] = of_kind(results(images), "SR")
    assert cited(report) == {image.SOPInstanceUID for image in images}
    assert node.actions(document.StudyInstanceUID).count("object.ignored") == 1


def test_a_sender_may_propose_128_contexts_and_private_classes(site):
    node, _ = site
    [private] = study(positives=[True], SOPClassUID="1.2.826.0.1.3680043.8.498.1")
    contexts = [
        *AllStoragePresentationContexts[:127],
        build_context(private.SOPClassUID, uids.JPEGBaseline8Bit),
    ]
    association = application_entity("PACS").associate("127.0.0.1", node.port, contexts, "SCOPENODE")
    assert len(association.accepted_contexts) == 128
    assert association.send_c_store(private).Status == 0
    association.release()
    assert node.study(private.StudyInstanceUID) is None


def test_the_called_ae_title_routes_a_study_whose_headers_say_nothing(site):
    node, results = site
    # The first of several pictures may precede the acetic acid, so the lesion is in the second.
    images = study("colposcopy", [False, True], BodyPartExamined="", StudyDescription="")
    send(node.port, images, called="SCOPENODE_COLPO")
    assert of_kind(results(images), "SEG")[0].SegmentSequence[0].SegmentLabel == "Acetowhite area"


def test_an_unknown_study_is_held_until_a_person_routes_it(site):
    node, results = site
    images = study(BodyPartExamined="", StudyDescription="Endoscopy")
    uid = images[0].StudyInstanceUID
    assert send(node.port, images) == [0, 0]
    assert "nothing in its headers" in node.command("status", "--state", "held").stdout
    assert "scopenode route" in node.command("retry", uid).stderr
    assert "inference" not in node.actions(uid)

    assert node.command("route", images[0].AccessionNumber, "--as", "uc").returncode == 0

    assert len(of_kind(results(images), "SR")) == 1


@pytest.mark.parametrize("conflict", ["two patients", "two different images"])
def test_conflicting_images_are_kept_and_never_mixed(site, conflict):
    node, results = site
    first, second = study()
    if conflict == "two patients":
        second.PatientID = "SOMEONE-ELSE"
    else:
        second.SOPInstanceUID = first.SOPInstanceUID
    uid, stored_before = first.StudyInstanceUID, len(list((node.data_dir / "spool/images").iterdir()))

    assert send(node.port, [first, second]) == [0, 0]

    assert conflict in node.wait_for_state(uid, "held").reason
    assert len(list((node.data_dir / "spool/images").iterdir())) == stored_before + 2
    assert "--without-conflicts" in node.command("route", uid, "--as", "uc").stderr
    node.command("route", uid, "--as", "uc", "--without-conflicts")
    [report] = of_kind(results([first]), "SR")
    assert "1 of 1" in report_text(report)
    assert report.PatientID == first.PatientID


def test_an_abort_during_the_third_image_and_then_all_five_again_give_one_result(site):
    node, results = site
    images, spool = study(positives=[False] * 5), node.data_dir / "spool"
    before = len(list((spool / "images").iterdir()))
    association = associate(node.port, images)
    for image in images[:2]:
        association.send_c_store(image)
    request, message = C_STORE(), C_STORE_RQ()
    request.AffectedSOPClassUID, request.AffectedSOPInstanceUID = (
        images[2].SOPClassUID,
        images[2].SOPInstanceUID,
    )
    request.MessageID, request.DataSet = 3, BytesIO(encode(images[2], False, True))
    message.primitive_to_message(request)
    for fragment in list(message.encode_msg(1, 8000))[:3]:
        association.dul.send_pdu(fragment)
    wait_for(lambda: len(list((spool / "images").iterdir())) == before + 3)
    association.abort()

    send(node.port, images)

    [report] = of_kind(results(images), "SR")
    assert len(cited(report)) == 5
    assert len(list((spool / "images").iterdir())) == before + 5
    wait_for(lambda: not list((spool / "incoming").iterdir()))


def test_a_600_mb_clip_streams_through_a_receiver_with_little_memory(site, tmp_path):
    node, _ = site
    clip = as_clip(study(BodyPartExamined="STOMACH")[0], [picture("uc", True).pixels], content=b"....")
    start = encoded(clip)[: -len(b"....") - 12]
    with (path := tmp_path / "clip.dcm").open("wb") as file:
        file.write(start + struct.pack("<I", 600_000_000))
        file.seek(600_000_000, os.SEEK_CUR)
        file.write(b"\xfe\xff\xdd\xe0\0\0\0\0")

    # The node reads the first association, and a receiver process the second.
    for association in [associate(node.port, [clip]) for _ in range(2)]:
        assert association.send_c_store(path).Status == 0
        association.release()

    own, *others = map(memory_kib, receiving_processes(node.process.pid))
    assert own < 200_000
    assert all(each < 90_000 for each in others)
    [stored] = (each for each in (node.data_dir / "spool/images").iterdir() if each.stat().st_size > 6e8)
    stored.unlink()


def test_a_pdu_that_claims_gigabytes_ends_its_connection_at_once(site):
    with socket.create_connection(("127.0.0.1", site[0].port), 5) as connection:
        connection.sendall(struct.pack(">BxI", 1, 4_000_000_000))
        assert connection.makefile("rb").read() == bytes([7, 0, 0, 0, 0, 4, 0, 0, 2, 0]), "an A-ABORT"


def test_a_study_that_trickles_in_for_longer_than_the_quiet_period_gives_one_result(site):
    node, results = site
    images = study(positives=[False] * 8)
    for image in images:
        send(node.port, [image])
        time.sleep(0.2)
    [report] = of_kind(results(images), "SR")
    assert len(cited(report)) == 8


def test_an_image_without_a_study_is_refused_with_the_cause(site):
    node, _ = site
    [image] = study(positives=[True], StudyInstanceUID="")
    association = associate(node.port, [image])
    status = association.send_c_store(image)
    association.release()
    assert (status.Status, status.ErrorComment) == (0xC000, "StudyInstanceUID is missing or malformed")
    assert "image.refused" in node.command("audit", "show").stdout


def test_50_senders_at_once_and_many_silent_connections_do_not_get_in_each_others_way(site):
    node, _ = site
    silent = [socket.create_connection(("127.0.0.1", node.port)) for _ in range(300)]
    studies = [study(BodyPartExamined="STOMACH") for _ in range(50)]
    with ThreadPoolExecutor(len(studies)) as pool:
        assert list(pool.map(lambda images: send(node.port, images), studies)) == [[0, 0]] * len(studies)
    for connection in silent:
        connection.close()
    assert all("gastroscopy" in node.study(images[0].StudyInstanceUID).reason for images in studies)
    assert node.command("audit", "verify").returncode == 0


def test_a_killed_worker_is_replaced(site):
    node, results = site
    os.kill(wait_for(lambda: worker_of(node)), signal.SIGKILL)
    send(node.port, images := study())
    assert len(of_kind(results(images), "SR")) == 1


def test_the_receiver_loads_no_models_and_shows_no_patient_without_a_login(site):
    node, results = site
    send(node.port, images := study())
    results(images)

    assert "libtorch" not in Path(f"/proc/{node.process.pid}/maps").read_text()
    assert "libtorch" in Path(f"/proc/{worker_of(node)}/maps").read_text()
    assert all(path.stat().st_mode & 0o077 == 0 for path in node.data_dir.rglob("*"))
    http = f"http://127.0.0.1:{node.http_port}"
    assert urllib.request.urlopen(f"{http}/healthz").status == 200
    assert 'scopenode_studies{state="delivered"}' in urllib.request.urlopen(f"{http}/metrics").read().decode()
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{http}/api/studies")


def test_a_node_that_is_told_to_stop_lets_a_sender_finish(tmp_path):
    images = study(BodyPartExamined="STOMACH")
    with servers.node(tmp_path, "--destination", f"PACS@127.0.0.1:{free_port()}") as node:
        association = associate(node.port, images)
        node.process.terminate()
        wait_for(lambda: echo(node, "PACS", "SCOPENODE").returncode)
        assert [association.send_c_store(image).Status for image in images] == [0, 0]
        association.release()
        assert node.process.wait(30) == 0


@pytest.mark.parametrize("flag", ["--port", "--http-port"])
def test_a_port_in_use_is_named_with_its_remedy(site, flag, tmp_path):
    ports = {"--port": free_port(), "--http-port": free_port(), flag: site[0].port}
    second = run(BIN / "scopenode", "serve", *(part for pair in ports.items() for part in pair), cwd=tmp_path)
    assert second.returncode == 1
    assert f"{site[0].port}: the port is in use" in second.stderr
    assert second.stderr.endswith(f"choose another with {flag}.\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_results_outlast_a_killed_node_and_a_pacs_that_is_down_and_then_silent(tmp_path):
    images = study()
    uid = images[0].StudyInstanceUID
    with servers.node(tmp_path, "--destination", f"PACS@127.0.0.1:{free_port()}", "--allow-research") as node:
        send(node.port, images)
        wait_for(lambda: "check its host and port" in node.log.read_text())
        assert "does not answer" in node.command("status").stdout
        worker = worker_of(node)
        node.process.kill()
        status = Path(f"/proc/{worker}/status")
        wait_for(lambda: not status.exists() or "zombie" in status.read_text())

    silent = socket.create_server(("127.0.0.1", 0))
    port = silent.getsockname()[1]
    with servers.node(tmp_path, "--destination", f"PACS@127.0.0.1:{port}", "--allow-research") as node:
        with silent:
            call, _ = silent.accept()
        with call, servers.storescp(tmp_path / "pacs", port) as stored:
            node.wait_for_state(uid, "delivered")
        assert len(of_kind(stored(), "SR")) == 1
        assert node.actions(uid).count("inference") == len(images)
    assert node.process.returncode == 0
    assert node.command("audit", "verify").returncode == 0


@pytest.mark.slow
def test_research_results_stay_on_the_node_until_a_destination_opts_in(tmp_path):
    images, port = study(), free_port()
    uid, destination = images[0].StudyInstanceUID, ["--destination", f"PACS@127.0.0.1:{port}"]
    with servers.storescp(tmp_path / "pacs", port) as stored:
        with servers.node(tmp_path, *destination) as node:
            send(node.port, images)
            node.wait_for_state(uid, "kept")
            assert "stay on the node" in node.log.read_text()
            assert stored() == []
        with servers.node(tmp_path, *destination, "--allow-research") as node:
            node.command("retry", uid)
            node.wait_for_state(uid, "delivered")
    [report] = of_kind(stored(), "SR")
    assert "v1" in report.SeriesDescription


@pytest.mark.slow
def test_each_destination_gets_what_it_accepts(tmp_path):
    profile, config = tmp_path / "profile.cfg", tmp_path / "scopenode.toml"
    profile.write_text(
        "[[TransferSyntaxes]]\n[Old]\nTransferSyntax1 = LittleEndianImplicit\n"
        "[[PresentationContexts]]\n[Old]\n"
        "PresentationContext1 = ComprehensiveSRStorage\\Old\n"
        "PresentationContext2 = SecondaryCaptureImageStorage\\Old\n"
        "[[Profiles]]\n[Old]\nPresentationContexts = Old\n"
    )
    ports = {"PACS": free_port(), "NOSEG": free_port()}
    config.write_text(
        "".join(
            f'[[destinations]]\nae_title = "{title}"\nhost = "127.0.0.1"\n'
            f'port = {port}\nallow_research = true\norigins = ["PACS"]\n'
            for title, port in ports.items()
        )
    )
    with (
        servers.storescp(tmp_path / "implicit", ports["PACS"], "+xi") as implicit,
        servers.storescp(tmp_path / "noseg", ports["NOSEG"], "-xf", profile, "Old") as without_seg,
        servers.node(tmp_path, "--config", config) as node,
    ):
        send(node.port, images := study())
        reason = node.wait_for_state(images[0].StudyInstanceUID, "incomplete").reason
    assert reason == "SEG for NOSEG: it does not accept Segmentation Storage"
    assert sorted(result.Modality for result in without_seg()) == ["OT", "SR"]
    assert of_kind(implicit(), "SEG")[0].pixel_array.any()


@pytest.mark.slow
def test_a_pacs_that_is_full_and_then_breaks_off_on_one_result_gets_the_others(tmp_path):
    answers, stored = [0xA700, 0x0110], []

    def on_store(event):
        if event.dataset.Modality == "SEG" and not answers:
            event.assoc.abort()
        elif not answers:
            stored.append(event.dataset.Modality)
        return answers.pop(0) if answers else 0

    pacs, port = application_entity("PACS"), free_port()
    pacs.supported_contexts = AllStoragePresentationContexts
    pacs.start_server(("127.0.0.1", port), block=False, evt_handlers=[(evt.EVT_C_STORE, on_store)])
    try:
        with servers.node(tmp_path, "--destination", f"PACS@127.0.0.1:{port}", "--allow-research") as node:
            send(node.port, first := study())
            wait_for(
                lambda: "did not answer a C-STORE" in (node.study(first[0].StudyInstanceUID).reason or "")
            )
            send(node.port, second := study(positives=[False]))
            node.wait_for_state(second[0].StudyInstanceUID, "delivered")
            assert node.study(first[0].StudyInstanceUID).state == "delivering"
            assert "out of resources" in node.log.read_text()
    finally:
        pacs.shutdown()
    assert sorted(stored) == ["OT", "OT", "SR", "SR"]


@pytest.mark.slow
def test_a_result_that_the_pacs_does_not_commit_to_is_sent_again(tmp_path):
    stored, port = [], free_port()

    def on_action(event):
        """It answers on the same association, and loses the first result once."""
        asked = event.action_information
        lost, *kept = listed = asked.ReferencedSOPSequence
        answer = dataset(TransactionUID=asked.TransactionUID, ReferencedSOPSequence=kept or listed)
        if kept:
            lost.FailureReason, answer.FailedSOPSequence = 0x0112, [lost]
        report = answer, 1 + bool(kept), commitment.PUSH_MODEL, commitment.WELL_KNOWN_INSTANCE
        threading.Timer(0.05, event.assoc.send_n_event_report, report).start()
        return 0, None

    pacs = application_entity("PACS")
    pacs.supported_contexts = [*AllStoragePresentationContexts, build_context(commitment.PUSH_MODEL)]
    on_store = (evt.EVT_C_STORE, lambda event: stored.append(event.dataset.Modality) or 0)
    pacs.start_server(
        ("127.0.0.1", port), block=False, evt_handlers=[on_store, (evt.EVT_N_ACTION, on_action)]
    )
    destination = {
        "ae_title": "PACS",
        "host": "127.0.0.1",
        "port": port,
        "allow_research": True,
        "commitment": True,
    }
    try:
        with servers.node(tmp_path, env={"SCOPENODE_DESTINATIONS": json.dumps([destination])}) as node:
            send(node.port, images := study())
            actions = node.actions(node.wait_for_state(images[0].StudyInstanceUID, "delivered").study_uid)
    finally:
        pacs.shutdown()
    assert stored == ["SEG", "OT", "SR", "SEG"]
    assert (actions.count("delivery.refused"), actions.count("delivery.committed")) == (1, 3)


def test_a_write_that_fails_is_refused_and_leaves_no_file(site):
    node, results = site
    [image] = study(positives=[True])
    large = uncompressed(deepcopy(image), np.zeros((3000, 3000, 3), np.uint8))
    limits = resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE)
    for pid in receiving_processes(node.process.pid):
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (20_000_000, limits[1]))

    assert send(node.port, [large]) == [0xA700]

    for pid in receiving_processes(node.process.pid):
        resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
    assert not list((node.data_dir / "spool/incoming").iterdir())
    assert send(node.port, [large]) == [0]
    assert "blank" in report_text(of_kind(results([large]), "SR")[0])
