"""What a node and its worker leave behind, say aloud and connect to."""

import re
import urllib.request
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from sqlalchemy import update

from dicom_node.ledger.studies import retention
from dicom_node.ledger.tables import Study
from dicom_node.settings import Settings
from tests.support import servers
from tests.support.clips import as_clip
from tests.support.programs import BIN, background, free_port, program
from tests.support.studies import cited, of_kind, picture, send, study

SECRETS = {
    "PatientName": "Quux^Zebedee" + "e" * 70,
    "PatientID": "ID-778899",
    "AccessionNumber": "ACC-556677",
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Node and worker run under strace, which notes every address that they reach for."""
    folder, port = tmp_path_factory.mktemp("site"), free_port()
    calls = [
        program("strace"),
        "-Df",
        "--seccomp-bpf",
        "-Ao",
        folder / "calls",
        "-e",
        "connect,sendto,sendmsg",
    ]
    with ExitStack() as stack:
        stored = stack.enter_context(servers.storescp(folder / "pacs", port))
        env = {
            "SCOPENODE_BROKER_URL": stack.enter_context(servers.redis(folder)),
            "SCOPENODE_DATA_DIR": str(folder / "node"),
        }
        watch = ["redis-cli", "-u", env["SCOPENODE_BROKER_URL"], "monitor"]
        stack.enter_context(background(*watch, log=folder / "broker.log"))
        flags = ["--destination", f"PACS@127.0.0.1:{port}", "--allow-research"]
        node = stack.enter_context(servers.node(folder, *flags, env=env, wrapper=calls))
        celery = [BIN / "celery", "-A", "workers", "worker", "--loglevel", "DEBUG"]
        stack.enter_context(background(*calls, *celery, log=folder / "worker.log", env=env, cwd=folder))
        yield SimpleNamespace(node=node, folder=folder, port=port, stored=stored, env=env)


def delivered(site, images):
    assert set(send(site.node.port, images)) == {0}
    return site.node.wait_for_state(images[0].StudyInstanceUID, "delivered").study_uid


@pytest.mark.filterwarnings("ignore:.*(VR|PN component)")
def test_nothing_names_a_patient_and_only_configured_peers_are_reached(site):
    images = study(positives=[True] * 4, PatientBirthDate="19x", **SECRETS)
    as_clip(images[1], [picture("uc", True).pixels] * 3)
    images[2].PixelData = images[2].PixelData[:16] + bytes(len(images[2].PixelData) - 16)
    images[3].SOPInstanceUID = "../../../outside-the-spool"
    delivered(site, images)

    metrics = urllib.request.urlopen(f"http://127.0.0.1:{site.node.http_port}/metrics")
    logs = [site.node.log, site.folder / "worker.log", site.folder / "broker.log"]
    said = [metrics.read().decode(), *(log.read_text() for log in logs)]
    assert "scopenode.work" in said[-1]
    for secret in "Quux", "778899", "556677", images[0].StudyInstanceUID:
        assert not any(secret in words for words in said)
    assert all(
        path.stat().st_mode & 0o077 == 0 for path in [site.node.data_dir, *site.node.data_dir.rglob("*")]
    )
    assert not list(site.folder.parent.rglob("*outside-the-spool*"))

    reached = re.findall(r'sin6?_port=htons\((\d+)\).*?"([^"]+)"', (site.folder / "calls").read_text())
    broker_port = re.findall(r":(\d+)/", site.env["SCOPENODE_BROKER_URL"])[0]
    # Port 0 is glibc choosing among its own addresses, which sends nothing.
    assert {each for each in reached if each[0] != "0"} == {
        (str(site.port), "127.0.0.1"),
        (broker_port, "127.0.0.1"),
    }


def test_only_delivered_studies_are_purged_and_sending_one_again_restores_it(site):
    node = site.node
    spool = node.ledger.open_spool()
    *early, late = study(positives=[True, False, True])
    uid, spared = delivered(site, early), delivered(site, study())
    send(node.port, held := study(BodyPartExamined="STOMACH"))
    with node.ledger.write() as session:
        session.execute(update(Study).filter_by(study_uid=spared).values(for_training=True))
    retention.purge(node.ledger, spool, Settings(purge_after_days=1))
    assert "study.purged" not in node.actions(uid)

    retention.purge(node.ledger, spool, Settings(purge_after_days=0))

    left = b"".join(path.read_bytes() for path in (spool.root / "images").iterdir())
    assert [each.encode() in left for each in (uid, spared, held[0].StudyInstanceUID)] == [False, True, True]
    assert not list(spool.root.glob(f"results/{node.study(uid).id}-*"))
    assert "were purged" in node.command("retry", uid).stderr
    send(node.port, [late])
    assert "Send the whole study again" in node.wait_for_state(uid, "held").reason

    delivered(site, [*early, late])

    reports = of_kind([each for each in site.stored() if each.StudyInstanceUID == uid], "SR")
    assert sorted(len(cited(each.CurrentRequestedProcedureEvidenceSequence[0])) for each in reports) == [2, 3]


def test_files_that_a_crash_kept_from_the_ledger_are_removed_and_no_others(site):
    spool = site.node.ledger.open_spool()
    delivered(site, study())
    known = set((spool.root / "images").iterdir())
    for path in known:
        spool.mark(f"images/{path.name}")
    orphan = spool.root / spool.store("images/", b"never entered").path

    retention.OrphanCleaner(site.node.ledger, spool)()
    assert orphan.exists()
    retention.OrphanCleaner(site.node.ledger, spool, min_age=0)()

    assert set((spool.root / "images").iterdir()) == known
    assert not list((spool.root / "incoming").iterdir())


def test_a_patient_is_erased_from_every_file_of_a_running_node(site):
    delivered(site, study(PatientName="Plugh^Wendy", PatientID="ID-445566"))
    assert (
        site.node.command("erase", "--patient", "ID-445566", "--reason", "Request", "--yes").returncode == 0
    )
    contents = [
        path.read_bytes()
        for path in site.node.data_dir.rglob("*")
        if path.name != "images+probe" and path.is_file()
    ]
    assert not any(trace in content for content in contents for trace in (b"Plugh", b"445566"))
    assert site.node.command("audit", "verify").returncode == 0
