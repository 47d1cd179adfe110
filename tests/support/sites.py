"""A node's folder with a worker in this process, and bundles to install in it."""

import json
import shutil

from sqlalchemy import select

from dicom_node.imaging.headers import Header
from dicom_node.imaging.routing import Route
from dicom_node.ledger.review import reviews
from dicom_node.ledger.studies import findings, quiet_period
from dicom_node.ledger.studies.intake import IncomingImage, Origin
from dicom_node.ledger.tables import AuditEvent, Study
from dicom_node.network.ingest import Ingest
from dicom_node.settings import Settings
from models.card import CARD_FILE
from models.plugins import reference_folder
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


def receive(worker, images, pipeline="uc", close=True, bulk=False):
    """Enter images for a pipeline whatever their headers say, and let the quiet period pass."""
    ingest = Ingest(worker.settings.model_copy(update={"quiet_period": 0}), worker.ledger, worker.spool)
    for image in images:
        file = worker.spool.store("images/", encoded(image))
        origin = Origin("TEST", "test", bulk=bulk)
        is_needed = ingest.admit(
            IncomingImage(Header.of(image, file.sha256), Route(pipeline, "by test"), file, origin)
        )
        (worker.spool.unmark if is_needed else worker.spool.discard)(file.path)
    with worker.ledger.write() as session:
        for quiet in quiet_period.quiet_studies(session) if close else []:
            quiet_period.close(session, quiet)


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
        receive(self.worker, images, pipeline, close)

    def report(self, images, pipeline="uc"):
        self.receive(images, pipeline)
        while self.worker.work(pipeline):
            pass

    def review(self, study_id, position, reviewer="reviewer", **labels):
        with self.ledger.write() as session:
            study = session.get_one(Study, study_id)
            frame = findings.frames(session, study)[position - 1]
            reviews.enter(session, study, [frame], labels, reviewer)

    def rows(self, *columns):
        with self.ledger.read() as session:
            return session.execute(select(*columns).order_by(*columns[0].table.primary_key)).all()

    def events(self, start):
        logged = self.rows(AuditEvent.action, AuditEvent.detail)
        return [{"action": name} | json.loads(detail) for name, detail in logged if name.startswith(start)]
