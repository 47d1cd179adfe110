"""A node's folder with a worker in this process, and bundles to install in it."""

import json
import shutil

from sqlalchemy import select

from dicom_node.imaging.headers import Header
from dicom_node.imaging.routing import Route
from dicom_node.ledger.review import reviews
from dicom_node.ledger.studies import findings, intake, lifecycle
from dicom_node.ledger.tables import AuditEvent, Study
from dicom_node.settings import Settings
from models.card import CARD_FILE, reference_folder
from tests.support.studies import encoded
from workers.worker import Worker


def variant(folder, name="uc-site", version="1", outputs=("UC probability",), **training_data):
    """The reference's weights, under the card of a bundle that a site trained on generated images."""
    shutil.copytree(reference_folder("uc"), folder)
    card = json.loads((folder / CARD_FILE).read_text())
    card |= {"name": name, "version": version, "outputs": {each: card["outputs"][each] for each in outputs}}
    card["training_data"] |= {"real_images": 0} | training_data
    (folder / CARD_FILE).write_text(json.dumps(card))
    return folder


class Site:
    def __init__(self, scopenode, data_dir, **settings):
        self.scopenode, self.data_dir = scopenode, data_dir
        self.worker = Worker(Settings(data_dir=data_dir, **settings))
        self.ledger = self.worker.ledger

    def attempt(self, *arguments):
        return self.scopenode(*arguments, "--data-dir", self.data_dir)

    def run(self, *arguments):
        outcome = self.attempt(*arguments)
        assert outcome.exit_code == 0, outcome.output
        return outcome.output

    def refusal(self, *arguments):
        outcome = self.attempt(*arguments)
        assert outcome.exit_code != 0
        return outcome.output

    def receive(self, images, pipeline="uc", close=True):
        spool = self.worker.spool
        with self.ledger.write() as session:
            for image in images:
                file = spool.store("images/", encoded(image))
                header = Header.of(image, file.sha256)
                intake.admit(session, header, Route(pipeline, "by test"), file, 0, intake.Origin("test"))
                spool.entered(file.path)
            for quiet in lifecycle.quiet(session) if close else []:
                lifecycle.close(session, quiet)

    def report(self, images, pipeline="uc"):
        self.receive(images, pipeline)
        while self.worker.work(pipeline):
            pass

    def review(self, study_id, position, **labels):
        with self.ledger.write() as session:
            study = session.get_one(Study, study_id)
            frame = findings.frames(session, study)[position - 1]
            reviews.enter(session, study, [frame], reviews.Labels(**labels), "reviewer")

    def rows(self, *columns):
        with self.ledger.read() as session:
            return session.execute(select(*columns).order_by(*columns[0].table.primary_key)).all()

    def events(self, start):
        logged = self.rows(AuditEvent.action, AuditEvent.detail)
        return [{"action": name} | json.loads(detail) for name, detail in logged if name.startswith(start)]
