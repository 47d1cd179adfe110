"""This revision adds identities, origins, typed reasons and expiry.

It fills them from the audit log and the spool.
"""

import hashlib
import json
import secrets
import uuid
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import context, op
from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VR
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset

from dicom_node.errors import UserError
from dicom_node.imaging.headers import dataset, identity_of, items, text
from dicom_node.imaging.identity import Identity
from dicom_node.imaging.image_file import open_image
from dicom_node.ledger.spool import Spool

revision = "0006"
down_revision = "0005"

IDENTITY = ["patient_id", "issuer", "universal_issuer", "name", "birth_date", "sex", "accession_number"]
CONFLICTS = {
    "two patients share this Study Instance UID": "patient",
    "two different images share a SOP Instance UID": "pixels",
    "it was corrected": "corrected",
}
# A migration keeps its own copy of what it stores, so that a later release cannot change that.
COPIED_TEXT = [
    "PatientName",
    "PatientID",
    "IssuerOfPatientID",
    "AccessionNumber",
    "StudyID",
    "StudyDescription",
    "ReferringPhysicianName",
]
COPIED_CODES = ["StudyInstanceUID", "StudyDate", "StudyTime", "PatientBirthDate", "PatientSex"]
COPIED_ISSUERS = ["IssuerOfPatientIDQualifiersSequence", "IssuerOfAccessionNumberSequence"]
ISSUER = ["LocalNamespaceEntityID", "UniversalEntityID", "UniversalEntityIDType"]
WITHDRAWN = "its results were withdrawn"


def upgrade() -> None:
    spool: Path = context.config.attributes["spool"]
    has_run = bool(rows("SELECT 1 FROM bundle LIMIT 1") or rows("SELECT 1 FROM study LIMIT 1"))
    if has_run and not ((spool / "images").is_dir() or (spool / "bundles").is_dir()):
        raise UserError(
            f"The spool {spool} is not there, and the database cannot be upgraded without it. "
            "Check that it is mounted, and use the node's own settings."
        )
    create_tables()
    add_columns()
    convert_states()
    titles = [title for (title,) in rows("SELECT DISTINCT destination FROM delivery")]
    for study in rows("SELECT * FROM study ORDER BY id"):
        convert_study(study, spool, titles)
    tighten_columns()
    spool_id = Spool.create(spool, uuid.uuid4().hex).id if has_run else None
    run("INSERT INTO node_status (id, spool_id) VALUES (1, :spool_id)", spool_id=spool_id)


def flag(name: str, default: bool = False) -> sa.Column[bool]:
    """Return a Boolean column that is never null."""
    return sa.Column(name, sa.Boolean(), server_default=sa.true() if default else sa.false(), nullable=False)


def create_tables() -> None:
    op.create_table(
        "study_identity",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("study_id", sa.Integer(), sa.ForeignKey("study.id"), nullable=False, index=True),
        *(sa.Column(name, sa.String(), nullable=False) for name in ["status", *IDENTITY, "salt"]),
        sa.Column("patient_study", sa.LargeBinary(), nullable=False),
        sa.Index("ix_study_identity_patient_id", "patient_id"),
    )
    op.create_table(
        "arrival",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("image_id", sa.Integer(), sa.ForeignKey("image.id"), nullable=False, index=True),
        sa.Column("origin", sa.String(), nullable=False),
        sa.Column("destination", sa.String()),
        flag("for_training"),
    )
    op.create_table(
        "training_pull",
        sa.Column("study_uid", sa.String(), primary_key=True),
        sa.Column("started", sa.Double(), nullable=False),
    )
    op.create_table(
        "typed_reason",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("text", sa.String(), nullable=False),
        sa.Column("salt", sa.String(), nullable=False),
        sa.Column("sha256", sa.String(), nullable=False, index=True),
    )
    op.create_table(
        "node_status",
        sa.Column("id", sa.Integer(), primary_key=True, autoincrement=False),
        *(sa.Column(name, sa.String()) for name in ("spool_id", "restore", "bug")),
        *(sa.Column(name, sa.DateTime()) for name in ("ticked_at", "restored_at")),
        sa.Column("running_seconds", sa.Double(), server_default="0", nullable=False),
        sa.Column("bug_seen", sa.Double()),
    )


def add_columns() -> None:
    columns: dict[str, list[sa.Column[Any]]] = {
        "study": [
            sa.Column("state_since", sa.Double(), server_default="0", nullable=False),
            sa.Column("hold", sa.String(16)),
            sa.Column("last_version", sa.Integer(), server_default="0", nullable=False),
            flag("purged"),
            flag("reconciled", default=True),
        ],
        "image": [
            sa.Column("identity_id", sa.Integer()),
            sa.Column("attempts", sa.Integer(), server_default="0", nullable=False),
            flag("damaged"),
            flag("left_out"),
        ],
        "job": [flag("has_failed")],
        "report": [
            sa.Column("identity_id", sa.Integer()),
            sa.Column("kind", sa.String(), server_default="findings", nullable=False),
            sa.Column("retraction_id", sa.Integer()),
        ],
        "result": [
            sa.Column("first_version", sa.Integer()),
            sa.Column("content_sha256", sa.String()),
            sa.Column("retraction_id", sa.Integer()),
            flag("damaged"),
        ],
        "delivery": [flag("sent")],
    }
    for table, added in columns.items():
        for column in added:
            op.add_column(table, column)


def convert_states() -> None:
    """Give a column to each state that was told by a sentence or an empty hash."""
    run(
        "UPDATE report SET kind = 'withdrawal', summary = 'The earlier reports "
        "are withdrawn.' WHERE input_sha256 = ''"
    )
    run(
        "UPDATE study SET last_version = (SELECT coalesce(max(version), 0) "
        "FROM report WHERE study_id = study.id)"
    )
    run("UPDATE study SET reason = NULL WHERE state = 'retracted'")
    run(
        "UPDATE study SET hold = 'retracted', route_reason = 'before its results were withdrawn', "
        "route = coalesce((SELECT pipeline FROM conclusion WHERE study_id = study.id), 'unknown') "
        "WHERE route = 'hold' AND route_reason = :withdrawn",
        withdrawn=WITHDRAWN,
    )
    for sentence, conflict in CONFLICTS.items():
        run(
            "UPDATE image SET conflict = :conflict WHERE conflict = :sentence",
            conflict=conflict,
            sentence=sentence,
        )
        run(
            "UPDATE study SET hold = 'conflict' WHERE route = 'hold' AND route_reason = :sentence",
            sentence=sentence,
        )
    run(
        "UPDATE image SET left_out = true WHERE conflict = 'corrected' "
        "OR (conflict IS NOT NULL AND study_id IN (SELECT id FROM study WHERE hold IS NULL))"
    )
    # One whose C-STORE got no answer may have arrived. The audit log adds those that were being sent again.
    run("UPDATE delivery SET sent = true WHERE state IN ('stored', 'delivered') OR reason LIKE '%C-STORE%'")
    run("UPDATE delivery SET state = 'cancelled', reason = NULL WHERE reason = 'it was withdrawn'")


def convert_study(study: Any, spool: Path, titles: list[str]) -> None:
    """Fill the new tables and columns for one study."""
    images = rows("SELECT * FROM image WHERE study_id = :id ORDER BY id", id=study.id)
    reports = rows("SELECT * FROM report WHERE study_id = :id ORDER BY version", id=study.id)
    results = rows(
        "SELECT result.* FROM result JOIN report ON report.id = report_id "
        "WHERE study_id = :id ORDER BY result.id",
        id=study.id,
    )
    events = rows(
        "SELECT action, actor, detail FROM audit_event WHERE study_uid = :uid AND action IN "
        "('image.stored', 'image.duplicate', 'image.restored', "
        "'delivery.stored', 'report.retracted') ORDER BY id",
        uid=study.study_uid,
    )
    convert_identities(study, spool, images, reports, results)
    convert_retractions(reports, results, events)
    convert_arrivals(images, events, titles)
    convert_deliveries(study, reports, results, events)


def convert_identities(
    study: Any, spool: Path, images: list[Any], reports: list[Any], results: list[Any]
) -> None:
    """Read each identity from the files. Of a purged study, the SRs are left."""
    of_images = {image.id: None if image.purged else read_identity(spool / image.path) for image in images}
    of_reports = {each.report_id: read_identity(spool / each.path) for each in results if each.kind == "SR"}
    candidates = [
        *(of_images[image.id] for image in images if not image.conflict),
        *reversed(of_reports.values()),
    ]
    own = (each for each in candidates if each and each[0].patient_id == study.patient_id)
    current = next(own, None) or from_row(study)
    ids: dict[Identity, int] = {}

    def identity_row(found: tuple[Identity, Path | None] | None) -> int:
        values, path = found or current
        if values not in ids:
            if not ids:
                status = "current"
            elif values.conflict_with(current[0]):
                status = "other"
            else:
                status = "former"
            run(
                f"INSERT INTO study_identity (study_id, status, salt, patient_study, {', '.join(IDENTITY)}) "
                f"VALUES (:study_id, :status, :salt, :encoded, :{', :'.join(IDENTITY)})",
                study_id=study.id,
                status=status,
                salt=secrets.token_hex(16),
                encoded=encode(attributes_in(path) if path else attributes_of(study, values)),
                **asdict(values),
            )
            [(ids[values],)] = rows("SELECT max(id) FROM study_identity")
        return ids[values]

    current_id = identity_row(current)
    run("UPDATE image SET identity_id = :current WHERE study_id = :id", current=current_id, id=study.id)
    for image in images:
        found = of_images[image.id]
        if found is None and image.conflict in ("patient", "corrected"):
            found = Identity(name="UNKNOWN"), None  # It must never pass for the study's patient.
        if found and found[0] != current[0]:
            run("UPDATE image SET identity_id = :own WHERE id = :id", own=identity_row(found), id=image.id)
            if not image.conflict and (conflict := found[0].conflict_with(current[0])):
                hold_for_conflict(study, image, conflict)
    for report in reports:
        run(
            "UPDATE report SET identity_id = :own WHERE id = :id",
            own=identity_row(of_reports.get(report.id)),
            id=report.id,
        )


def read_identity(path: Path) -> tuple[Identity, Path | None] | None:
    """Return the identity in a file together with its path, or None if the file cannot be read."""
    with suppress(Exception), open_image(path) as image:  # A file may be damaged in any way.
        values = identity_of(image.header)
        return (values, path) if "StudyInstanceUID" in image.header else None
    return None


def from_row(study: Any) -> tuple[Identity, None]:
    """Return the identity that a study's own row gives, for a study that has no readable file."""
    return Identity(study.patient_id, name=study.patient_name, accession_number=study.accession_number), None


def attributes_in(path: Path) -> Dataset:
    """Copy a file's patient and study attributes as they are. They are repaired when a result is written."""
    with open_image(path) as image:
        source = image.header
    attributes = copied(source, [*COPIED_TEXT, *COPIED_CODES])
    if text(source, "SpecificCharacterSet"):
        attributes.SpecificCharacterSet = source.SpecificCharacterSet
    for keyword in COPIED_ISSUERS:
        setattr(attributes, keyword, [copied(item, ISSUER) for item in items(source, keyword)[:1]])
    return attributes


def copied(source: Dataset, keywords: list[str]) -> Dataset:
    """Copy values without decoding text, since its character set may be wrong."""
    result = Dataset()
    for keyword in keywords:
        written = getattr(source.get_item(keyword, keep_deferred=True), "value", None)
        if isinstance(written, bytes):
            written = written.rstrip(b"\0 ")[:1024]
            vr = dictionary_VR(keyword)
            value = written if vr in ("LO", "PN", "SH", "UT") else written.decode("latin-1")
            result.add(DataElement(keyword, vr, value, validation_mode=config.IGNORE))
    return result


def encode(attributes: Dataset) -> bytes:
    encoded = DicomBytesIO()
    encoded.is_implicit_VR = False
    encoded.is_little_endian = True
    write_dataset(encoded, attributes)
    return encoded.getvalue()


def attributes_of(study: Any, values: Identity) -> Dataset:
    return dataset(
        SpecificCharacterSet="ISO_IR 192",
        StudyInstanceUID=study.study_uid,
        PatientID=values.patient_id,
        PatientName=values.name,
        AccessionNumber=values.accession_number,
    )


def hold_for_conflict(study: Any, image: Any, conflict: Any) -> None:
    """Hold a study that was taken for one patient's, when only the Patient ID was compared."""
    run("UPDATE image SET conflict = :conflict WHERE id = :id", conflict=str(conflict), id=image.id)
    run("DELETE FROM job WHERE study_id = :id", id=study.id)
    run(
        "UPDATE study SET state = 'held', hold = 'conflict', reason = :why WHERE id = :id",
        why=conflict.sentence,
        id=study.id,
    )


def convert_retractions(reports: list[Any], results: list[Any], events: list[Any]) -> None:
    """Give each retraction a typed reason, which its reports and its notices refer to."""
    retractions = [json.loads(event.detail) for event in events if event.action == "report.retracted"]
    by_version = {report.version: report for report in reports}
    for retraction in retractions:
        text = by_version[retraction["versions"][0]].retracted
        salt = secrets.token_hex(16)
        sha256 = hashlib.sha256(f"{salt}\n{text}".encode()).hexdigest()
        run(
            "INSERT INTO typed_reason (text, salt, sha256) VALUES (:text, :salt, :sha256)",
            text=text,
            salt=salt,
            sha256=sha256,
        )
        [(reason_id,)] = rows("SELECT max(id) FROM typed_reason")
        notices = [result for result in results if result.sop_instance_uid in retraction["output_sha256"]]
        withdrawals = {each.id for each in reports if each.kind == "withdrawal"} & {
            each.report_id for each in notices
        }
        for report_id in withdrawals | {by_version[version].id for version in retraction["versions"]}:
            run("UPDATE report SET retraction_id = :reason WHERE id = :id", reason=reason_id, id=report_id)
        for notice in notices:
            run("UPDATE result SET retraction_id = :reason WHERE id = :id", reason=reason_id, id=notice.id)


def convert_arrivals(images: list[Any], events: list[Any], titles: list[str]) -> None:
    """Take each image's origins from the audit log. `titles` are all destinations that have been owed any."""
    by_file = {image.sha256: image.id for image in images}
    by_uid = {image.sop_instance_uid: image.id for image in images if not image.conflict}
    arrivals: dict[tuple[int, str], None] = {}
    for event in (each for each in events if each.action.startswith("image.")):
        detail = json.loads(event.detail)
        if image_id := by_file.get(detail["sha256"]) or by_uid.get(detail["sop_instance_uid"]):
            is_account = event.actor.startswith("account ") and "association" not in detail
            arrival = image_id, event.actor if is_account else event.actor.rpartition("@")[0]
            arrivals.pop(arrival, None)
            arrivals[arrival] = None
    only = titles[0] if len(titles) == 1 else None
    values = [
        {"image_id": image_id, "origin": origin, "destination": origin if origin in titles else only}
        for image_id, origin in arrivals
    ]
    if values:
        statement = (
            "INSERT INTO arrival (image_id, origin, destination) VALUES (:image_id, :origin, :destination)"
        )
        op.get_bind().execute(sa.text(statement), values)


def convert_deliveries(study: Any, reports: list[Any], results: list[Any], events: list[Any]) -> None:
    """Note what has been sent, and cancel what is owed of superseded reports and of a held study."""
    unfinished = rows(
        "SELECT delivery.id, destination, sop_instance_uid FROM delivery JOIN "
        "result ON result.id = result_id "
        "JOIN report ON report.id = report_id WHERE study_id = :id AND NOT sent",
        id=study.id,
    )
    details = [
        json.loads(event.detail) for event in events if unfinished and event.action == "delivery.stored"
    ]
    stored = {(each["destination"].rpartition("@")[0], each["sop_instance_uid"]) for each in details}
    for delivery in unfinished:
        if (delivery.destination, delivery.sop_instance_uid) in stored:
            run("UPDATE delivery SET sent = true WHERE id = :id", id=delivery.id)
    if results:
        run(
            "UPDATE delivery SET state = 'cancelled', reason = NULL WHERE state <> "
            "'delivered' AND result_id IN "
            "(SELECT result.id FROM result JOIN report ON report.id = report_id "
            "JOIN study ON study.id = study_id "
            "WHERE study_id = :id AND result.retraction_id IS NULL AND (version < "
            ":newest OR study.state = 'held'))",
            id=study.id,
            newest=reports[-1].version,
        )


def tighten_columns() -> None:
    """Add the constraints, and have SQLite never reuse the number of a study, an image or a result."""
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    never_reuse: dict[str, Any] = (
        {"recreate": "always", "table_kwargs": {"sqlite_autoincrement": True}} if is_sqlite else {}
    )
    run("DELETE FROM delivery WHERE state = 'cancelled' AND NOT sent")
    with op.batch_alter_table("study", **never_reuse) as study:
        study.drop_index("ix_study_delivered_at")
        study.drop_column("delivered_at")
        study.create_index("ix_study_state_purged_state_since", ["state", "purged", "state_since"])
        study.create_index("ix_study_reconciled", ["reconciled"])
    with op.batch_alter_table("image", **never_reuse) as image:
        image.alter_column("conflict", type_=sa.String(16))
        image.alter_column("identity_id", nullable=False)
        add_foreign_key(image, "image", "identity_id", "study_identity")
    with op.batch_alter_table("report") as report:
        report.drop_column("retracted")
        report.alter_column("kind", server_default=None)
        report.alter_column("input_sha256", nullable=True)
        report.alter_column("identity_id", nullable=False)
        add_foreign_key(report, "report", "identity_id", "study_identity")
        add_foreign_key(report, "report", "retraction_id", "typed_reason")
    with op.batch_alter_table("result", **never_reuse) as result:
        add_foreign_key(result, "result", "retraction_id", "typed_reason")
    run("UPDATE report SET input_sha256 = NULL WHERE input_sha256 = ''")


def add_foreign_key(batch: Any, table: str, column: str, target: str) -> None:
    batch.create_foreign_key(f"fk_{table}_{column}", target, [column], ["id"])
    batch.create_index(f"ix_{table}_{column}", [column])


def rows(statement: str, **values: Any) -> list[Any]:
    return list(op.get_bind().execute(sa.text(statement), values))


def run(statement: str, **values: Any) -> None:
    op.get_bind().execute(sa.text(statement), values)
