"""Any order of sends, corrections, outages, routes, retractions, purges and restores keeps the invariants."""

import os
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from sqlalchemy import select

from dicom_node.errors import UserError
from dicom_node.ledger import audit, backup
from dicom_node.ledger.restore import restore_backup
from dicom_node.ledger.studies import actions, erasure, lifecycle, reconciliation, retraction
from dicom_node.ledger.studies.outbox import Refusal
from dicom_node.ledger.tables import Delivery, Image, Job, Study
from dicom_node.network.clients.base import UnavailableError
from tests.support.stepped import OTHER_PATIENT, Pacs, SteppedNode, changed, small_study
from tests.support.studies import cited

SITES = ["NORTH", "SOUTH"]
STUDIES = [small_study(3), small_study(3)]
AS_WHOM = {
    "as they were": {},
    "name corrected": {"PatientName": "Quux^Zachary"},
    "another patient": OTHER_PATIENT,
    "another issuer": {"IssuerOfPatientID": "ELSEWHERE"},
}
a_study = st.sampled_from(range(len(STUDIES)))
a_site = st.sampled_from(SITES)


def patient_of(dataset):
    return dataset.PatientID, dataset.IssuerOfPatientID


def is_notice(result):
    return "WITHDRAWAL" in result.SeriesDescription


class Hospital(RuleBasedStateMachine):
    """Two sites share one node. What each has sent is noted here, apart from the node's own rows."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.sites = {title: Pacs(title, on_store=self.check_as_it_leaves(title)) for title in SITES}
        self.node = SteppedNode(self.folder / "node", *self.sites.values())
        self.sent = set()
        """Site, study, image and patient."""
        self.withdrawn = set()
        """The results that a site had when their study was retracted, by site and UID."""
        self.next_answer = None
        self.is_waiting = self.was_restored = self.has_erased = False

    def teardown(self):
        try:
            self.check_that_all_ends()
        finally:
            self.node.ledger.engine.dispose()
            shutil.rmtree(self.folder)

    def study(self, number):
        with self.node.ledger.read() as session:
            return session.scalar(select(Study).filter_by(study_uid=STUDIES[number][0].StudyInstanceUID))

    def act(self, number, action, **options):
        """Returns whether the study's state allowed it."""
        with suppress(UserError):
            return (study := self.study(number)) and self.node.act(action, study.id, **options)
        return False

    @initialize()
    def begin_with_a_delivered_study(self):
        self.send(0, "NORTH", 0, 2, "as they were", then="all")

    @rule(
        number=a_study,
        site=a_site,
        start=st.integers(0, 2),
        size=st.integers(1, 3),
        whom=st.sampled_from([*AS_WHOM, "as they were", "as they were"]),
        then=st.sampled_from(["nothing", "analyse", "all"]),
    )
    def send(self, number, site, start, size, whom, then):
        self.receive(changed(STUDIES[number][start : start + size], **AS_WHOM[whom]), site)
        if then != "nothing":
            self.node.analyse()
        if then == "all":
            self.node.deliver()

    @rule(number=a_study, site=a_site, whom=st.sampled_from(list(AS_WHOM)))
    def move_an_image(self, number, site, whom):
        other = STUDIES[1 - number][0].StudyInstanceUID
        self.receive(changed(STUDIES[number][:1], StudyInstanceUID=other, **AS_WHOM[whom]), site)

    def receive(self, images, site):
        self.sent |= {(site, each.StudyInstanceUID, each.SOPInstanceUID, patient_of(each)) for each in images}
        self.node.receive(images, site)

    @rule(answer=st.sampled_from([None, None, "refusal", "silence"]))
    def work(self, answer):
        self.next_answer = answer
        self.node.run()

    @rule(site=a_site)
    def begin_or_end_an_outage(self, site):
        self.sites[site].is_up = not self.sites[site].is_up

    @rule(number=a_study, keep=st.sampled_from(["first", "corrected"]), retract_first=st.booleans())
    def route(self, number, keep, retract_first):
        if retract_first:
            self.retract(number)
        self.act(number, actions.route, pipeline="uc", keep=keep)

    @rule(number=a_study)
    def retract(self, number):
        if self.act(number, retraction.retract, spool=self.node.spool, reason="Wrong"):
            uid = STUDIES[number][0].StudyInstanceUID
            for title, site in self.sites.items():
                own = (each for each in site.received if each.StudyInstanceUID == uid and not is_notice(each))
                self.withdrawn |= {(title, each.SOPInstanceUID) for each in own}

    @rule(number=a_study, action=st.sampled_from(["retry", "resend", "superseded", "discard"]))
    def administer(self, number, action):
        if action == "superseded":
            self.act(number, retraction.retract, spool=self.node.spool, reason="Old", superseded=True)
        elif action == "discard":
            self.act(number, actions.discard, spool=self.node.spool)
        else:
            self.act(number, getattr(actions, action))

    @rule(days=st.sampled_from([31, 91]))
    def purge(self, days):
        self.node.pass_days(days)

    @rule(which=st.integers(0, 20))
    def damage_a_file(self, which):
        with self.node.ledger.read() as session:
            paths = list(backup.named_files(session))
        if paths:
            (self.node.spool.root / paths[which % len(paths)]).write_bytes(b"damaged")

    @rule(whom=st.sampled_from(["ID-778899", "ID-112233"]))
    def erase(self, whom):
        with suppress(UserError):
            erasure.erase(self.node.ledger, self.node.spool, whom, "NORTH", "Request", "test")
            self.has_erased = True

    @rule()
    def back_up(self):
        backup.write_backup(self.node.settings, self.folder / "backup", "test")

    @precondition(lambda self: (self.folder / "backup").exists())
    @rule()
    def restore(self):
        self.node.ledger.engine.dispose()
        shutil.rmtree(self.node.data_dir)
        restore_backup(self.node.settings, self.folder / "backup", "test")
        self.node.start(*self.sites.values())
        self.is_waiting = self.was_restored = True

    @precondition(lambda self: self.is_waiting)
    @rule()
    def reconcile(self):
        with self.node.ledger.write() as session:
            reconciliation.keep_reconciling(session, "test")
        self.is_waiting = False

    def check_as_it_leaves(self, title):
        def check(result):
            answer, self.next_answer = self.next_answer, None
            assert not self.is_waiting, "nothing leaves a restored node until it is reconciled"
            has = [
                each
                for each in self.sites[title].received
                if each.StudyInstanceUID == result.StudyInstanceUID
            ]
            if is_notice(result):
                assert has, "only a site that has results hears of their retraction"
            else:
                self.check_findings(title, result)
            if answer == "silence":  # It stores the result, and the answer is lost.
                self.sites[title].received.append(result)
                raise UnavailableError("it did not answer")
            return Refusal("no") if answer else None

        return check

    def check_findings(self, title, result):
        uid = result.StudyInstanceUID
        theirs = {
            (site, image)
            for site, study, image, patient in self.sent
            if (study, patient) == (uid, patient_of(result))
        }
        images = cited(result) & {each.SOPInstanceUID for study in STUDIES for each in study}
        assert images <= {image for _, image in theirs}, "it covers only images that came as its patient's"
        assert title in {site for site, _ in theirs}, "it goes only to a site that sent this patient's study"
        with self.node.ledger.read() as session:
            study = session.scalars(select(Study).filter_by(study_uid=uid)).one()
            assert not lifecycle.open_conflicts(session, study), (
                "nothing leaves while the patient is in doubt"
            )
            assert str(result.PatientName) == study.patient_name, "nothing leaves under a former name"
        assert self.was_restored or (title, result.SOPInstanceUID) not in self.withdrawn, (
            "a retracted result stays"
        )

    @invariant()
    def no_site_has_two_reports_of_one_version(self):
        for site in self.sites.values():
            reports = {each.SOPInstanceUID: each for each in site.kind("SR")}.values()
            versions = Counter((each.StudyInstanceUID, each.SeriesDescription.split()[2]) for each in reports)
            assert max(versions.values(), default=1) == 1

    @invariant()
    def the_ledger_follows_its_table(self):
        with self.node.ledger.read() as session:
            for study in session.scalars(select(Study)):
                rules = lifecycle.STATES[study.state]
                assert [each.status for each in study.identities].count("current") == 1
                assert rules.needs_worker or not session.get(Job, study.id)
                assert study.state != "analysing" or session.get(Job, study.id)
                assert not rules.needs_person or study.reason
                counted = session.scalars(select(Image).filter_by(study_id=study.id, conflict=None)).all()
                assert len({each.sop_instance_uid for each in counted}) == len(counted)
                assert not any(each.identity.values.conflict_with(study.identity.values) for each in counted)

    @invariant()
    def the_spool_has_what_the_ledger_names_and_no_more(self):
        with self.node.ledger.read() as session:
            named = set(backup.named_files(session))
        present = {str(path.relative_to(self.node.spool.root)) for path in self.node.files()}
        assert present <= named
        assert self.was_restored or named <= present  # A backup leaves damaged files out.

    def check_that_all_ends(self):
        """Once every PACS is back, all work ends, whoever has withdrawn results is told, and all expires."""
        if self.is_waiting:
            self.reconcile()
        self.next_answer = None
        for site in self.sites.values():
            site.is_up = True
        self.node.run(rounds=3)
        assert not lifecycle.IN_PROGRESS & {state for (state,) in self.node.rows(Study.state)}
        assert {state for (state,) in self.node.rows(Delivery.state)} <= {"delivered", "cancelled"}
        for title, uid in self.withdrawn if not (self.was_restored or self.has_erased) else ():
            received = self.sites[title].received
            first = [each.SOPInstanceUID for each in received].index(uid)
            study = received[first].StudyInstanceUID
            assert any(is_notice(each) and each.StudyInstanceUID == study for each in received[first:])
        self.node.pass_days(91)
        assert self.node.files() == []
        with self.node.ledger.read() as session:
            audit.verify(session, self.node.checkpoints.read())


TestHospital = Hospital.TestCase
TestHospital.settings = settings(
    max_examples=int(os.environ.get("STATE_MACHINE_RUNS", 25)), stateful_step_count=30
)
