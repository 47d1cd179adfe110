"""This module writes one version of a report as an ORU^R01, from its SR. The same SR gives the same bytes."""

import base64
import hashlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pydicom import Dataset
from pydicom.sr.coding import Code

from dicom_node.imaging.headers import identity_of, items, text
from dicom_node.network.hl7.message import standard
from dicom_node.results import codes
from dicom_node.results.terms import RESEARCH_USE

Status = Literal["preliminary", "final", "corrected", "withdrawn"]
# Each status has a code for the order and one for its observations, from HL7 tables 0123 and 0085.
STATUSES: dict[Status, tuple[str, str]] = {
    "preliminary": ("P", "P"),
    "final": ("F", "F"),
    "corrected": ("C", "C"),
    "withdrawn": ("X", "W"),
}
REPORT = Code("AI-REPORT", codes.SCHEME, "ScopeNode report")
STUDY_UID = Code("113014", "DCM", "Study")
USE = Code("USE", codes.SCHEME, "Permitted use")
RESEARCH = Code("RESEARCH", codes.SCHEME, RESEARCH_USE)
PDF = Code("18748-4", "LN", "Diagnostic imaging study")
AUTHORS = {codes.CLINICIANS_RESULT.value: "Clinician", codes.MODEL_RESULT.value: "Model"}

_MESSAGE = standard()
_field = _MESSAGE.field


class Observation(NamedTuple):
    """An observation holds the escaped fields of one OBX segment."""

    value_type: str
    name: str
    value: str
    units: str = ""
    author: str = ""
    site: str = ""


def control_id(sop_instance_uid: str) -> str:
    """Return the control ID of a report's message, which is the same on each try."""
    return _digest(sop_instance_uid)


def observation_result(
    report: Dataset, pdf: bytes | None, status: Status, is_research: bool, sender: str, receiver: str
) -> bytes:
    """Write the message for an SR, with its PDF if one is given."""
    identity = identity_of(report)
    study_uid = text(report, "StudyInstanceUID")
    zone = text(report, "TimezoneOffsetFromUTC")
    written_at = text(report, "ContentDate") + text(report, "ContentTime")[:6] + zone
    examined_at = text(report, "StudyDate") and text(report, "StudyDate") + text(report, "StudyTime")[:6]
    order_status, observation_status = STATUSES[status]

    observations = list(_evaluations(report))
    if is_research:
        observations.insert(1, Observation("CWE", _code(USE), _code(RESEARCH)))
    observations.append(Observation("ST", _code(STUDY_UID), _field(study_uid)))
    if pdf:
        document = _field("", "application", "pdf", "Base64") + "^" + base64.b64encode(pdf).decode()
        observations.append(Observation("ED", _code(PDF), document))

    header = {
        3: _field(sender),
        5: _field(receiver),
        7: written_at,
        9: "ORU^R01^ORU_R01",
        10: control_id(text(report, "SOPInstanceUID")),
        11: "P",
        12: "2.5.1",
        18: "UNICODE UTF-8",
    }
    request = {
        1: "1",
        2: _field(identity.accession_number),
        # All versions share this number, by which each replaces the one before.
        3: _field(_digest(study_uid), sender),
        4: _code(REPORT),
        7: examined_at.partition(".")[0],
        18: _field(identity.accession_number),
        22: written_at,
        25: order_status,
    }
    segments = [
        _MESSAGE.segment("MSH", header),
        _MESSAGE.segment("PID", _patient(report)),
        _MESSAGE.segment("OBR", request),
    ]
    for number, each in enumerate(observations, 1):
        sub_id = f"{number}.{each.site}" if each.site else str(number)
        fields = {1: str(number), 2: each.value_type, 3: each.name, 4: sub_id, 5: each.value}
        fields |= {6: each.units, 11: observation_status, 17: each.author}
        segments.append(_MESSAGE.segment("OBX", fields))
    return "".join(segments).encode(errors="replace")


def _patient(report: Dataset) -> dict[int, str]:
    identity = identity_of(report)
    qualifiers = items(report, "IssuerOfPatientIDQualifiersSequence")
    kind = text(qualifiers[0], "UniversalEntityIDType") if identity.universal_issuer else ""
    authority = "&".join(map(_field, [identity.issuer, identity.universal_issuer, kind])).rstrip("&")
    name = next(filter(None, identity.name.split("=")), "")
    family, given, middle, prefix, suffix = [*name.split("^"), "", "", "", ""][:5]
    return {
        1: "1",
        3: f"{_field(identity.patient_id)}^^^{authority}".rstrip("^"),
        5: _field(family, given, middle, suffix, prefix) or '""',
        7: identity.birth_date,
        8: identity.sex,
    }


def _evaluations(report: Dataset) -> Iterator[Observation]:
    """Yield what an SR says of the whole study, the headline first."""
    for section in items(report, "ContentSequence"):
        if _code_in(section, "ConceptNameCodeSequence").value == codes.QUALITATIVE_EVALUATIONS.value:
            is_signed = text(report, "VerificationFlag") == "VERIFIED"
            yield from _observations(section, "" if is_signed else "Model")


def _observations(container: Dataset, author: str) -> Iterator[Observation]:
    method = _field(author.upper(), author, codes.SCHEME) if author else ""
    for item in items(container, "ContentSequence"):
        concept = _code_in(item, "ConceptNameCodeSequence")
        name = _code(concept)
        if text(item, "RelationshipType") != "CONTAINS":
            continue
        match text(item, "ValueType"):
            case "CONTAINER":
                yield from _observations(item, AUTHORS.get(concept.value, author))
            case "TEXT":
                yield Observation("FT", name, _field(str(item.TextValue)), author=method)
            case "CODE":
                site = _code_in(next(iter(items(item, "ContentSequence")), Dataset()), "ConceptCodeSequence")
                # A chart may show only the name, which must then tell segments and authors apart.
                title = ", ".join(filter(None, [concept.meaning, site.meaning, author.lower()]))
                name = _field(concept.value, title, concept.scheme_designator)
                value = _code(_code_in(item, "ConceptCodeSequence"))
                yield Observation("CWE", name, value, author=method, site=_field(site.value))
            case "NUM":
                [measured] = items(item, "MeasuredValueSequence")
                units = _code(_code_in(measured, "MeasurementUnitsCodeSequence"))
                yield Observation("NM", name, f"{float(measured.NumericValue):g}", units, method)


def _code_in(item: Dataset, keyword: str) -> Code:
    code = next(iter(items(item, keyword)), Dataset())
    value = text(code, "CodeValue") or text(code, "LongCodeValue")
    return Code(value, text(code, "CodingSchemeDesignator"), text(code, "CodeMeaning"))


def _code(code: Code) -> str:
    return _field(code.value, code.meaning, code.scheme_designator)


def _digest(uid: str) -> str:
    """Shorten a UID to the 20 characters that HL7 allows an ID."""
    return hashlib.sha256(uid.encode()).hexdigest()[:20].upper()
