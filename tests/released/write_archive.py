"""Writes 0545f6f.tar.xz: what that release stored, with work pending. All its studies are generated.

It uses that release's modules, so run it from a checkout of that commit:

    PYTHONPATH=. python PATH/TO/write_archive.py PATH/TO/0545f6f.tar.xz
"""

import json
import shutil
import sys
import tarfile
import tempfile
from copy import deepcopy
from datetime import timedelta
from pathlib import Path

import numpy as np
from PIL import Image
from sqlalchemy import update
from training.wrapping import as_study

from dicom_node.ledger import findings, purge, reviews
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.tables import Study, now
from tests.support import servers
from tests.support.programs import free_port, wait_for
from tests.support.sites import variant
from tests.support.studies import picture, save, send

NAMES = ["delivered", "purged", "retracted", "corrected", "conflict", "unknown", "owed", "open"]


def small_study(name):
    pipeline = "colposcopy" if name == "owed" else "uc"
    pictures = (Image.fromarray(picture(pipeline, each).pixels) for each in (True, False))
    images = as_study((np.asarray(each.resize((480, 360))) for each in pictures), pipeline, generated=True)
    for image in images:
        image.SpecificCharacterSet = "ISO_IR 100"
        image.PatientName = f"TÄST^{name.upper()}"
        image.PatientID = f"ID-{name}"
        image.IssuerOfPatientID = "NORTH"
        image.PatientBirthDate = "19700131"
        image.PatientSex = "F"
        image.AccessionNumber = name
        if name == "unknown":
            image.BodyPartExamined = image.StudyDescription = ""
    return images


def as_patient(images, patient_id):
    copies = deepcopy(images)
    for image in copies:
        image.PatientID = patient_id
    return copies


def live_through(folder, env, studies, bundle, backup):
    port = free_port()
    flags = ["--destination", f"PACS@127.0.0.1:{port}", "--allow-research"]
    env = env | {"SCOPENODE_SENDERS": json.dumps([{"ae_title": "SCOPE", "host": "127.0.0.1"}])}
    uids = {name: images[0].StudyInstanceUID for name, images in studies.items()}
    folder.mkdir()
    with servers.node(folder, *flags, env=env) as node:

        def command(*arguments):
            assert (ran := node.command(*arguments)).returncode == 0, ran.stderr

        with servers.storescp(folder / "pacs", port):
            for name in NAMES[:4]:
                send(node.port, studies[name])
                node.wait_for_state(uids[name], "delivered")
            for name in "retracted", "corrected":
                command("retract", name, "--reason", f"The study is {name}")
                node.wait_for_state(uids[name], "retracted")
            send(node.port, as_patient(studies["corrected"], "ID-right"))
            command("route", "corrected", "--as", "uc", "--corrected")
            node.wait_for_state(uids["corrected"], "delivered")
        with node.ledger.write() as session:
            long_ago = now() - timedelta(days=99)
            session.execute(update(Study).filter_by(accession_number="purged").values(delivered_at=long_ago))
            reviewed = session.get_one(Study, 1)
            first = findings.frames(session, reviewed)[:1]
            reviews.enter(session, reviewed, first, reviews.Labels(mayo=2), "account reviewer")
        purge.purge(node.ledger, Spool(node.data_dir / "spool"), 30)
        send(node.port, [studies["conflict"][0], *as_patient(studies["conflict"][1:], "ID-other")])
        send(node.port, studies["unknown"])
        (folder / "lab.csv").write_text("Accession number,Patient ID,HPV\nowed,ID-owed,positive\n")
        command("clinical", folder / "lab.csv")
        send(node.port, studies["owed"], calling="SCOPE")
        wait_for(lambda: "waiting for" in (node.study(uids["owed"]).reason or ""))
        command("users", "add", "reviewer", "--role", "reviewer")
        command("models", "install", bundle)
        shutil.rmtree(node.data_dir / "spool/bundles/backbones")  # They are public, and large.
    with servers.node(folder, *flags, "--quiet-period", 20, env=env) as node:
        send(node.port, studies["open"])
        assert node.command("backup", "write", backup).returncode == 0
        node.process.kill()
    return node.data_dir


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(archive):
    studies = {name: small_study(name) for name in NAMES}
    with tempfile.TemporaryDirectory() as temporary, servers.postgresql() as url:
        scratch = Path(temporary)
        kept = scratch / "kept"
        for name, images in studies.items():
            save(images, kept / "studies" / name)
        bundle = variant(kept / "bundle")
        data_dir = live_through(scratch / "small", {}, studies, bundle, kept / "sqlite-backup")
        shutil.copytree(data_dir, kept / "data-folder")
        env = {"SCOPENODE_DATABASE_URL": url}
        live_through(scratch / "large", env, studies, bundle, kept / "postgresql-backup")
        with tarfile.open(archive, "w:xz", preset=9) as packed:
            packed.add(kept, ".", filter=anonymous)


if __name__ == "__main__":
    main(sys.argv[1])
