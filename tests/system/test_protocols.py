"""One node among Orthanc, DCMTK and an audit repository, by every protocol that it speaks."""

import base64
import gzip
import json
import socket
import socketserver
import threading
from contextlib import ExitStack
from copy import deepcopy
from types import SimpleNamespace
from xml.etree import ElementTree

import httpx
import pytest
from pydicom import Dataset
from sqlalchemy import select

from dicom_node.ledger.tables import AuditEvent
from dicom_node.network import tls
from dicom_node.network.clients.connect import client_for
from dicom_node.network.reconciliation import stored_study
from dicom_node.settings import Settings
from dicom_node.settings.peers import Tls
from tests.support import servers
from tests.support.certificates import authority, certificate
from tests.support.clips import as_clip
from tests.support.programs import free_port, program, run, validation_errors, wait_for
from tests.support.studies import cited, encoded, of_kind, picture, report_text, save, send, study

DICOMWEB = {"Plugins": ["/usr/share/orthanc/plugins/libOrthancDicomWeb.so"]}


def repository(settings, messages):
    class Reader(socketserver.BaseRequestHandler):
        def handle(self):
            with tls.context(Tls(**settings), server=True).wrap_socket(
                self.request, server_side=True
            ) as secured:
                stream = secured.makefile("rb").read()
            while stream:
                length, _, rest = stream.partition(b" ")
                messages.append(rest[: int(length)])
                stream = rest[int(length) :]

    server = socketserver.TCPServer(("127.0.0.1", 0), Reader)
    server.handle_error = lambda *_: None  # Doctor hangs up after the handshake.
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, port, secure_port, messages = tmp_path_factory.mktemp("site"), free_port(), free_port(), []
    signer = authority(folder)
    ours, theirs = certificate("node", signer), certificate("peer", signer)
    with_tls = ["+tls", theirs["key"], theirs["certificate"], "-pw", "+cf", signer]
    with ExitStack() as stack:
        known = {"DicomModalities": {"node": {"AET": "SCOPENODE", "Host": "127.0.0.1", "Port": port}}}
        pacs = stack.enter_context(servers.orthanc(folder / "pacs", **known, **DICOMWEB))
        web = stack.enter_context(servers.orthanc(folder / "web", **DICOMWEB))
        secure = stack.enter_context(servers.storescp(folder / "secure", secure_port, *with_tls))
        syslog = stack.enter_context(repository(theirs, messages))
        stack.callback(syslog.shutdown)
        everything = {"allow_research": True, "origins": ["PACS", "ORTHANC", "SECURE", "WEB", "archive"]}
        here = {"host": "127.0.0.1"} | everything
        destinations = [
            here | {"ae_title": "ORTHANC", "port": pacs.port, "commitment": True},
            here | {"ae_title": "SECURE", "port": secure_port, "tls": True, "results": ["sr"], "iocm": True},
            everything | {"ae_title": "WEB", "url": f"http://127.0.0.1:{web.http_port}/dicom-web/"},
        ]
        settings = {
            "DESTINATIONS": destinations,
            "SENDERS": [{"ae_title": "PACS", "host": "127.0.0.1"}],
            "TLS": ours,
            "SYSLOG": {"host": "localhost", "port": syslog.server_address[1]},
            "PORT": port,
        }
        env = {f"SCOPENODE_{name}": json.dumps(value) for name, value in settings.items()}
        node = stack.enter_context(servers.node(folder, "--port", port, env=env))
        node.port = port
        yield SimpleNamespace(**locals())


@pytest.fixture
def command(site, scopenode, monkeypatch):
    for name, value in site.env.items():
        monkeypatch.setenv(name, value)
    return lambda *arguments: scopenode(*arguments, "--data-dir", site.node.data_dir)


def stored_in(site, uid):
    def of(orthanc):
        found = orthanc.call("/tools/lookup", uid.encode())
        return [each for filed in found for each in orthanc.instances(filed["ID"])]

    return of(site.pacs), [each for each in site.secure() if each.StudyInstanceUID == uid], of(site.web)


def store_with_tls(site, files, *options):
    return run(
        program("storescu"),
        "-xy",
        *options,
        "-aet",
        "SECURE",
        "-aec",
        "SCOPENODE",
        "127.0.0.1",
        site.port,
        *files,
    )


def test_a_study_sent_with_tls_gives_each_destination_its_choice_of_results(site, tmp_path):
    images = study()
    uid = images[0].StudyInstanceUID
    silent = [socket.create_connection(("127.0.0.1", site.port)) for _ in range(3)]
    silent[0].send(b"\x16\x03")

    assert store_with_tls(site, save(images, tmp_path), *site.with_tls).returncode == 0

    site.node.wait_for_state(uid, "delivered")
    pacs, secure, web = stored_in(site, uid)
    assert (
        sorted(each.Modality for each in pacs) == sorted(each.Modality for each in web) == ["OT", "SEG", "SR"]
    )
    assert [each.Modality for each in secure] == ["SR"]
    assert site.node.actions(uid).count("delivery.committed") == 3
    for connection in silent:
        connection.close()


def test_a_tls_peer_needs_a_certificate_from_the_authority(site, tmp_path):
    files, stranger = save(study(), tmp_path), certificate("stranger", authority(tmp_path))
    forged = ["+tls", stranger["key"], stranger["certificate"], "-pw", "+cf", site.signer]
    for options in [], ["+tla", "+cf", site.signer], forged:
        assert store_with_tls(site, files, *options).returncode != 0
    assert "it must use TLS" in site.node.log.read_text()
    wait_for(lambda: site.node.log.read_text().count("its TLS handshake fails") >= 2)


def test_doctor_passes_a_sound_site_and_names_each_fault(site, command, monkeypatch, tmp_path):
    wait_for(lambda: "A worker is ready" in site.node.log.read_text())
    sound = command("doctor", "--no-inference")
    assert sound.exit_code == 0, sound.output

    destinations = deepcopy(site.destinations)
    destinations[0]["tls"], destinations[2]["url"] = True, f"http://127.0.0.1:{free_port()}"
    monkeypatch.setenv("SCOPENODE_DESTINATIONS", json.dumps(destinations))
    monkeypatch.setenv("SCOPENODE_TLS", json.dumps(site.ours | {"authority": str(authority(tmp_path))}))
    monkeypatch.setenv("SCOPENODE_BROKER_URL", f"redis://:secret@127.0.0.1:{free_port()}")
    broken = command("doctor", "--no-inference")

    failures = "\n".join(line for line in broken.stdout.splitlines() if line.startswith("FAIL"))
    assert broken.exit_code == 1
    assert "secret" not in broken.output
    for remedy in "broker_url", "that it uses TLS", "is not trusted", "check its url", "Check tls.authority":
        assert remedy in failures


def test_orthanc_sends_a_study_by_stow_rs_with_a_token(site, command):
    command("users", "add", "archive", "--role", "sender")
    [token] = (word for word in command("users", "token", "archive").stdout.split() if len(word) > 30)
    root, images = f"http://127.0.0.1:{site.node.http_port}/dicomweb/", study()
    site.web.call(
        "/dicom-web/servers/node", {"Url": root, "HttpHeaders": {"Authorization": f"Bearer {token}"}}, "PUT"
    )

    site.web.call("/dicom-web/servers/node/stow", {"Resources": [site.web.upload(images)]})

    uid = site.node.wait_for_state(images[0].StudyInstanceUID, "delivered").study_uid
    assert site.node.actions(uid).count("image.stored") == 2

    def post(
        *parts, end=b"--b--", token=token, kind='multipart/related; type="application/dicom"; boundary=b'
    ):
        body = b"".join(b"--b\r\nContent-Type: application/dicom\r\n\r\n%b\r\n" % part for part in parts)
        headers = {"Authorization": f"Bearer {token}", "Content-Type": kind}
        return httpx.post(f"{root}studies/{uid}", content=b"A preamble.\r\n" + body + end, headers=headers)

    known, foreign = encoded(images[0]), encoded(study()[0])
    mixed = post(known, foreign, b"no DICOM")
    assert (mixed.status_code, len(Dataset.from_json(mixed.text).FailedSOPSequence)) == (202, 2)
    answers = (
        post(known),
        post(foreign),
        post(known, token="wrong"),
        post(known, kind="text/xml"),
        post(known, end=b""),
    )
    assert [answer.status_code for answer in answers] == [200, 409, 401, 415, 400]
    body = b"--b\r\nContent-Type: application/dicom\r\n\r\n%b\r\n--b--" % known
    for encoding, content, status in (
        ("gzip", gzip.compress(body[:999]) + gzip.compress(body[999:]), 200),
        ("gzip", gzip.compress(body)[:-999], 400),
        ("gzip", body, 400),
        ("br", body, 415),
    ):
        headers = answers[0].request.headers.copy()
        del headers["Content-Length"]
        headers["Content-Encoding"] = encoding
        assert httpx.post(f"{root}studies", content=content, headers=headers).status_code == status
    assert not list((site.node.data_dir / "spool/incoming").glob("images*"))


def test_a_clip_among_stills_is_analysed_and_a_broken_one_is_named(site, tmp_path):
    still, clip, broken = study(positives=[True] * 3)
    film = [picture("uc", positive).pixels for positive in [False] * 25 + [True] * 25]
    as_clip(clip, film), as_clip(broken, film, content=b"no clip!")

    assert send(site.port, [still, clip, broken]) == [0, 0, 0]

    site.node.wait_for_state(clip.StudyInstanceUID, "delivered")
    results = stored_in(site, clip.StudyInstanceUID)[0]
    [report] = of_kind(results, "SR")
    assert "Not assessed: 1 of 4 images" in report_text(report)
    assert "look inflamed: 2 of 3 assessed" in report_text(report)
    assert "Video was sampled: 97 frames were not examined" in report_text(report)
    [seg] = (each for each in of_kind(results, "SEG") if clip.SOPInstanceUID in cited(each))
    assert {26 <= each.value <= 50 for each in seg.iterall() if each.keyword == "ReferencedFrameNumber"} == {
        True
    }
    assert [error for path in save(results, tmp_path) for error in validation_errors(path)] == []


@pytest.mark.parametrize("protocol", ["get", "move", "web"])
def test_pull_fetches_studies_by_accession_number_and_by_date(site, command, protocol, monkeypatch):
    year = {"get": 2001, "move": 2002, "web": 2003}[protocol]
    first, second, later, other = (
        study(positives=[False], StudyDate=f"{year}03{day}") for day in (10, 11, 13, 11)
    )
    second.append(
        as_clip(
            study(
                **{
                    each.keyword: each.value
                    for each in second[0]
                    if each.keyword.startswith(("Study", "Acc"))
                }
            )[0],
            [picture("uc", False).pixels] * 3,
        )
    )
    other[0].Modality = "CT"
    for images in first, second, later, other:
        (site.web if protocol == "web" else site.pacs).upload(images)
    source = site.destinations[2] if protocol == "web" else site.destinations[0] | {"retrieve": protocol}
    monkeypatch.setenv("SCOPENODE_DESTINATIONS", json.dumps([source]))

    one = command("pull", "--accession", first[0].AccessionNumber, "--accession", "NONE")
    both = command("pull", "--date", f"{year}-03-01..{year}-03-12", "--for-training")

    assert (one.exit_code, both.exit_code) == (1, 0), both.output
    assert "NONE: not found" in one.stderr
    assert f"{first[0].AccessionNumber}: already here" in both.stdout
    for images, state in (first, "delivered"), (second, "kept"):
        pulled = site.node.wait_for_state(images[0].StudyInstanceUID, state)
        assert (pulled.bulk, pulled.for_training) == (True, True)
        assert site.node.actions(pulled.study_uid).count("image.stored") == len(images)
    assert "pulled for training" in pulled.reason
    assert "delivery.queued" not in site.node.actions(pulled.study_uid)
    command("pull", "--accession", second[0].AccessionNumber)
    site.node.wait_for_state(pulled.study_uid, "delivered")
    assert site.node.study(later[0].StudyInstanceUID) is site.node.study(other[0].StudyInstanceUID) is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--accession", "A1"], "Name the PACS with --from"),
        (["--accession", "*"], "no accession number"),
        (["--date", "01/02/2026"], "Write year, month and day"),
        (["--date", "20260301-20260201"], "ends before it starts"),
        (["--date", "2026-03-01", "--from", "SECURE"], "it refuses C-FIND"),
    ],
)
def test_a_pull_that_cannot_work_names_the_cause(command, arguments, message):
    assert message in command("pull", *arguments).stderr


def test_after_a_patient_correction_results_are_withdrawn_and_made_anew(site, command, tmp_path):
    send(site.port, images := study(PatientID="WRONG"))
    uid = site.node.wait_for_state(images[0].StudyInstanceUID, "delivered").study_uid
    wrong = {each.SOPInstanceUID for each in stored_in(site, uid)[0]}
    wrong_in_secure = {each.SOPInstanceUID for each in stored_in(site, uid)[1]}
    for image in images:
        image.PatientID = "RIGHT"
    send(site.port, images)
    assert "scopenode retract" in command("route", uid, "--as", "uc", "--corrected").stderr

    assert command("retract", uid, "--reason", "Filed under another patient").exit_code == 0

    site.node.wait_for_state(uid, "retracted")
    pacs, secure, _ = (
        [each for each in held if each.SOPInstanceUID not in wrong] for held in stored_in(site, uid)
    )
    [note], [notice], [page] = secure, of_kind(pacs, "SR"), of_kind(pacs, "OT")
    assert (note.ConceptNameCodeSequence[0].CodeValue, cited(note)) == ("113037", wrong_in_secure)
    assert "WITHDRAWN: Filed under another patient" in report_text(notice)
    assert cited(notice) < wrong
    assert {each.PatientID for each in (note, notice, page)} == {"WRONG"}
    assert [error for path in save([note, notice, page], tmp_path) for error in validation_errors(path)] == []

    assert command("route", uid, "--as", "uc", "--corrected").exit_code == 0

    assert site.node.wait_for_state(uid, "delivered").patient_id == "RIGHT"
    [report] = of_kind([each for each in stored_in(site, uid)[0] if each.PatientID == "RIGHT"], "SR")
    assert "v3" in report.SeriesDescription
    assert "1 of 2" in report_text(report)


def test_superseded_results_are_rejected_where_the_pacs_understands_that(site, command):
    early, late = study()
    send(site.port, [early])
    uid = site.node.wait_for_state(early.StudyInstanceUID, "delivered").study_uid
    first = {each.SOPInstanceUID for each in stored_in(site, uid)[1]}
    assert "no superseded report" in command("retract", uid, "--superseded", "--reason", "Outdated").stderr
    send(site.port, [late])
    site.node.wait_for_state(uid, "delivered")

    command("retract", uid, "--superseded", "--reason", "Outdated")

    site.node.wait_for_state(uid, "delivered")
    pacs, secure, _ = stored_in(site, uid)
    [note] = of_kind(secure, "KO")
    assert (cited(note), of_kind(pacs, "KO"), len(of_kind(pacs, "SR"))) == (first, [], 2)


@pytest.mark.parametrize("title", ["ORTHANC", "WEB"])
def test_a_pacs_lists_our_results_for_reconciling(site, title):
    images = study("colposcopy", PatientID="LISTED")
    send(site.port, images)
    uid = site.node.wait_for_state(images[0].StudyInstanceUID, "delivered").study_uid
    pacs = site.pacs if title == "ORTHANC" else site.web
    pacs.upload(images)
    settings = Settings(destinations=[each for each in site.destinations if each["ae_title"] == title])
    client = client_for(settings, settings.destinations[0])

    stored = stored_study(client, uid)

    results = [each for each in stored_in(site, uid)[0] if each.Manufacturer == "ScopeNode"]
    assert stored.patient_ids == {"LISTED"}
    assert {
        (each.version, each.series_uid, each.sop_class_uid, each.sop_instance_uid) for each in stored.results
    } == {(1, each.SeriesInstanceUID, each.SOPClassUID, each.SOPInstanceUID) for each in results}
    assert stored_study(client, "1.2.3").patient_ids == set()


def test_every_audit_row_reaches_the_repository_as_a_dicom_audit_message(site):
    send(site.port, images := study(positives=[False], PatientID='<&"7'))
    site.node.wait_for_state(images[0].StudyInstanceUID, "delivered")
    with site.node.ledger.read() as session:
        hashes = set(session.scalars(select(AuditEvent.hash)))

    def received():
        return [ElementTree.fromstring(line[line.index(b"<AuditMessage") :]) for line in list(site.messages)]

    wait_for(
        lambda: (
            hashes
            <= {
                base64.b64decode(each.find(".//*[@type='hash']").get("value")).decode() for each in received()
            }
        )
    )
    assert all(line.startswith(b"<85>1 20") and b" DICOM+RFC3881 " in line for line in site.messages)
    [stored] = (
        each
        for each in received()
        if each.find(".//*[@csd-code='image.stored']") is not None
        and images[0].StudyInstanceUID in each.itertext()
    )
    assert stored.find(".//EventID").get("csd-code") == "110104"
    assert stored.find("*[@ParticipantObjectTypeCode='1']").get("ParticipantObjectID") == '<&"7'
