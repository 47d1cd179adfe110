"""This module compares the two PACS, the spool and the ledger with what was sent."""

from collections import Counter, defaultdict
from itertools import pairwise

from pydicom import dcmread
from sqlalchemy import select

from benchmarks.campaign.hospital import SITES
from benchmarks.campaign.traffic import claim_of
from dicom_node.ledger.studies.retention import OrphanCleaner
from dicom_node.ledger.tables import Image, Study
from tests.support.programs import BIN, run
from tests.support.studies import cited


def broken_promises(hospital, traffic):
    """Return how often each promise was broken, and how many studies are in each state."""
    broken = Counter()
    filed = defaultdict(list)
    for site in SITES:
        for path in (hospital.folder / site).iterdir():
            result = dcmread(path, stop_before_pixels=True)
            filed[result.StudyInstanceUID].append((site, result))
    current = {uid: current_reports(results) for uid, results in filed.items()}
    for uid, results in filed.items():
        broken.update(misfiled(traffic, uid, results))
        broken["studies with two current reports"] += len(current[uid]) > 1
    with hospital.ledger.read() as session:
        studies = {each.study_uid: each for each in session.scalars(select(Study))}
        for study in studies.values():
            broken.update(undelivered(study, filed[study.study_uid]))
            broken["studies stuck without a cause"] += study.state != "delivered" and (
                study.state != "held" or study.study_uid not in traffic.may_be_held
            )
        for (study_uid, image_uid), claim in traffic.acknowledged.items():
            study = studies[study_uid]
            copies = session.scalars(select(Image).filter_by(study_id=study.id, sop_instance_uid=image_uid))
            is_kept = any(hospital.spool.is_intact(each.path, each.sha256) for each in copies)
            is_reported = any(
                image_uid in cited(report) and claim_of(site, report) == claim
                for site, report in current.get(study_uid, [])
            )
            broken["acknowledged images lost"] += not (is_kept and (is_reported or study.state == "held"))
    return broken, Counter(str(each.state) for each in studies.values())


def broken_after_expiry(hospital):
    hospital.let_all_expire()
    while hospital.spool.marked().keys() - {"images/probe"}:  # The node does this too, ten minutes later.
        OrphanCleaner(hospital.ledger, hospital.spool, min_age=0)()
    left = [path for folder in ("images", "results") for path in (hospital.spool.root / folder).iterdir()]
    verifications = [
        run(BIN / "scopenode", "audit", "verify", "--data-dir", each, env=hospital.env)
        for each in hospital.data_dirs
    ]
    return {
        "files left after expiry": len(left),
        "breaks in the audit chain": sum(each.returncode != 0 for each in verifications),
        "bugs logged": sum(each.log.read_text().count("met a bug") for each in hospital.services),
    }


def current_reports(results):
    """Return the SRs that no other names as its predecessor."""
    reports = [(site, each) for site, each in results if each.Modality == "SR"]
    sequences = (each.get("PredecessorDocumentsSequence", []) for _, each in reports)
    replaced = {uid for sequence in sequences for item in sequence for uid in cited(item)}
    return [(site, each) for site, each in reports if each.SOPInstanceUID not in replaced]


def misfiled(traffic, study_uid, results):
    broken = Counter()
    sent = {image: claims for (uid, image), claims in traffic.claims.items() if uid == study_uid}
    sites = {site for claims in sent.values() for site, _, _ in claims}
    for site, result in results:
        _, patient_id, name = claim_of(site, result)
        ids = [{claim[1] for claim in sent[image]} for image in cited(result) & sent.keys()]
        is_known = any(claim[1:] == (patient_id, name) for claims in sent.values() for claim in claims)
        broken["results under a wrong patient"] += not is_known or any(patient_id not in each for each in ids)
        broken["results at a wrong site"] += site not in sites
    # A report under a patient that was corrected since must have been followed by its withdrawal.
    reports = [each for _, each in results if each.Modality == "SR"]
    withdrawn = {each.PatientID for each in reports if "WITHDRAWAL" in each.SeriesDescription}
    broken["wrong reports left standing"] += len({each.PatientID for each in reports} - withdrawn) > 1
    return broken


def undelivered(study, results):
    arrived = {result.SOPInstanceUID for _, result in results}
    owed = {result.sop_instance_uid for report in study.reports[-1:] for result in report.results}
    answered = [
        (each.input_sha256, each.identity_id, each.retraction_id)
        for each in study.reports
        if each.input_sha256
    ]
    return {
        "delivered results that the PACS lacks": len(owed - arrived) if study.state == "delivered" else 0,
        "inputs with two sets of UIDs": sum(a == b for a, b in pairwise(answered)),
    }
