"""A node in this process that a test moves on step by step, beside PACS that keep results in memory.

Its ledger, spool, worker and writers are the real ones. Its model outlines any picture that is mostly red.
"""

import json
import threading
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count

import numpy as np
from pydicom import dcmread
from pydicom.uid import generate_uid
from sqlalchemy import select, update

from dicom_node.ledger import audit, node_status
from dicom_node.ledger.audit.checkpoints import Checkpoints
from dicom_node.ledger.studies import dispatch, origins, quiet_period, retention
from dicom_node.ledger.studies.intake import Origin
from dicom_node.ledger.tables import AuditEvent, Delivery, Image, Job, State, Study, now
from dicom_node.network.clients.base import Client, UnavailableError
from dicom_node.network.clients.connect import client_for
from dicom_node.network.delivery import DeliveryTask
from dicom_node.network.ingest import IncomingObject, Ingest
from dicom_node.network.reconciliation import reconcile_waiting
from dicom_node.periodic import PeerError
from dicom_node.settings import Settings
from models.card import Bundle
from models.findings import WORKING_SIZE, Box, Finding, Picture, Region, Summary
from models.plugins import reference_folder
from tests.support.studies import encoded, of_kind, uncompressed
from training.synthetic.wrapping import as_study
from workers.analyst import Analyst
from workers.worker import Worker

PATIENT = {
    "PatientID": "ID-778899",
    "PatientName": "Quux^Zebedee",
    "PatientBirthDate": "19700131",
    "PatientSex": "M",
    "IssuerOfPatientID": "NORTH",
}
OTHER_PATIENT = {"PatientID": "ID-112233", "PatientName": "Xyzzy^Yolanda", "PatientBirthDate": "19811224"}
_seeds = count()


def small_study(size=2, **attributes):
    """Tiny lossless stills, each unlike any other. The model outlines them all."""
    pictures = [
        np.random.default_rng(next(_seeds)).integers(0, 120, (32, 40, 3), np.uint8) for _ in range(size)
    ]
    for picture in pictures:
        picture[..., 0] += 130
    images = as_study(pictures, "uc", generated=True)
    for image, picture in zip(images, pictures, strict=True):
        uncompressed(image, picture).update(PATIENT | attributes)
    return images


def changed(images, **attributes):
    copies = deepcopy(images)
    for image in copies:
        image.update(attributes)
    return copies


def moved(images, **attributes):
    """The same images, as a PACS sends them once it has put them in another study."""
    return changed(images, StudyInstanceUID=generate_uid(None), **attributes)


class RedModel:
    working_size = WORKING_SIZE
    region_kind = "uc_evidence"
    WHOLE = Box(0, 0, 1, 1)

    def assess(self, pictures):
        return [self.finding(each) if isinstance(each, Picture) else each for each in pictures]

    def finding(self, picture):
        is_red = bool(picture.pixels[..., 0].mean() > 128)
        region = (
            Region.from_scores(self.region_kind, self.WHOLE, np.ones((4, 4), np.float32)) if is_red else None
        )
        return Finding(
            statement="Red" if is_red else "Pale", positive=is_red, field_of_view=self.WHOLE, region=region
        )

    def reconsider(self, outcomes, *_):
        return outcomes

    def summarise(self, outcomes, clinical):
        return Summary(f"Images: {len(outcomes)}.", list(outcomes), details=[f"Age: {clinical.age}."])


def red_analyst():
    analyst = Analyst("uc", reference_folder("uc") / "absent")
    analyst.bundle = Bundle.open(reference_folder("uc"))
    analyst.model = RedModel()
    analyst.fault = None
    return analyst


@dataclass
class Pacs:
    """A destination. `on_store` may return a refusal, or raise, as a client would."""

    title: str
    options: dict = field(default_factory=dict)
    is_up: bool = True
    received: list = field(default_factory=list)
    patients: dict = field(default_factory=dict)
    """The Patient ID that it has for each Study Instance UID."""
    on_store: object = None
    is_on_network: bool = False
    """The node reaches it with a real client, at the address in `options`."""

    @property
    def settings(self):
        return {
            "ae_title": self.title,
            "host": "127.0.0.1",
            "port": 104,
            "allow_research": True,
        } | self.options

    def kind(self, modality):
        return of_kind(self.received, modality)

    @property
    def descriptions(self):
        return [each.SeriesDescription.removesuffix(" (research use)") for each in self.received]


@dataclass(frozen=True)
class MemoryClient(Client):
    pacs: Pacs

    def echo(self):
        if not self.pacs.is_up:
            raise UnavailableError("it is down")

    @contextmanager
    def storing(self, results):
        self.echo()
        yield self.store

    def store(self, result):
        stored = dcmread(self.settings.spool / result.path)
        if refusal := self.pacs.on_store and self.pacs.on_store(stored):
            return refusal
        self.pacs.received.append(stored)
        return None

    def search(self, study_uid, level="STUDY", series_uid=""):
        self.echo()
        own = [each for each in self.pacs.received if each.StudyInstanceUID == study_uid]
        if level == "STUDY":
            return iter([*own, *filter(None, [self.pacs.patients.get(study_uid)])])
        key = "SeriesInstanceUID" if level == "SERIES" else "SOPInstanceUID"
        return iter(
            {each[key].value: each for each in own if series_uid in ("", each.SeriesInstanceUID)}.values()
        )

    def find(self, **_):
        raise NotImplementedError

    def retrieve(self, *_):
        raise NotImplementedError


def on_network(**options):
    """The destination PACS, at a real server's port or URL."""
    unused = {"host": None, "port": None} if "url" in options else {}
    return Pacs("PACS", unused | options, is_on_network=True)


class SteppedNode:
    def __init__(self, data_dir, *pacs, **settings):
        self.data_dir = data_dir
        self.start(*pacs, **settings)

    def start(self, *pacs, **settings):
        """Start it, or start it again with other settings."""
        self.pacs = {each.title: each for each in pacs}
        self.settings = Settings(
            data_dir=self.data_dir, destinations=[each.settings for each in pacs], **settings
        )
        self.worker = Worker(self.settings)
        self.analyst = red_analyst()
        self.worker.models.analyst = lambda *_: self.analyst
        self.ledger = self.worker.ledger
        self.spool = self.worker.spool
        self.ingest = Ingest(self.settings, self.ledger, self.spool)
        self.checkpoints = Checkpoints(self.settings)
        self.checkpoints.create_key()
        self.clients = {each: self._client(each) for each in self.settings.destinations}
        with self.ledger.write() as session:
            audit.record(session, "node.started")
            for destination in self.settings.destinations:
                if destination.former_ae_title:
                    origins.take_over(session, destination)
            dispatch.follow_settings(session, self.settings.destinations)
        self.checkpoints.write(self.ledger)

    def _client(self, destination):
        pacs = self.pacs[destination.ae_title]
        if pacs.is_on_network:
            return client_for(self.settings, destination)
        return MemoryClient(self.settings, destination, pacs)

    def receive(self, images, origin="PACS"):
        for image in images:
            if origin in self.pacs:
                self.pacs[origin].patients[image.StudyInstanceUID] = image
            assert (receipt := self.offer(encoded(image), origin)).status == 0, receipt.reason

    def offer(self, content, origin="PACS"):
        incoming = IncomingObject(self.ingest)
        incoming.write(content)
        return incoming.finish(Origin(origin, f"{origin}@127.0.0.1"))

    def analyse(self):
        """Close every open study, and let the worker try each job once, whatever their due times."""
        with self.ledger.write() as session:
            for study in session.scalars(select(Study).filter_by(state=State.RECEIVING)).all():
                study.closes_at = now()
                quiet_period.close(session, study)
            session.execute(update(Job).values(due_at=now()))
        while self.worker.work(self.analyst.pipeline):
            pass
        with self.ledger.write() as session:
            for study in dispatch.reported(session):
                dispatch.dispatch(session, study, self.settings.destinations)

    def deliver(self):
        with self.ledger.write() as session:
            session.execute(update(Delivery).values(due_at=now()))
        with suppress(PeerError):
            reconcile_waiting(self.ledger, self.clients)
        for client in self.clients.values():
            with suppress(PeerError):
                DeliveryTask(client, self.ledger, self.spool, self.checkpoints, threading.Event())()

    def run(self, images=(), origin="PACS", rounds=1):
        self.receive(images, origin)
        for _ in range(rounds):
            self.analyse()
            self.deliver()

    def pass_days(self, days):
        with self.ledger.write() as session:
            node_status.read(session).running_seconds += days * retention.DAY_SECONDS
        retention.purge(self.ledger, self.spool, self.settings)

    def act(self, action, study_id=1, **options):
        with self.ledger.write() as session:
            return action(session, session.get_one(Study, study_id), actor="test", **options)

    def study(self, study_id=1):
        with self.ledger.read() as session:
            return session.get(Study, study_id)

    def state(self, study_id=1):
        return self.study(study_id).state

    def rows(self, *columns):
        with self.ledger.read() as session:
            return session.execute(select(*columns).order_by(*columns[0].table.primary_key)).all()

    def details(self, action):
        rows = self.rows(AuditEvent.action, AuditEvent.detail)
        return [json.loads(row.detail) for row in rows if row.action == action]

    def actions(self, study_id=1):
        with self.ledger.read() as session:
            return [event.action for event in audit.trail(session, session.get(Study, study_id).study_uid)]

    def image_files(self):
        return [self.spool.root / path for (path,) in self.rows(Image.path)]

    def files(self):
        return sorted(
            path
            for folder in ("images", "results", "incoming")
            for path in (self.spool.root / folder).iterdir()
        )
