"""The heading of an overlay or a PDF says whose examination it shows, since pages get printed and copied."""

from typing import NamedTuple, Self

from pydicom import Dataset

from dicom_node.imaging.headers import text, written_date
from dicom_node.results import patient_study
from dicom_node.results.encoder import ResultEncoder


class Heading(NamedTuple):
    """A heading holds the patient and the examination, in words for a reader."""

    name: str
    patient_id: str
    born: str
    examined: str
    accession_number: str
    institution: str

    @classmethod
    def of(cls, encoder: ResultEncoder) -> Self:
        patient = patient_study.as_dataset(encoder.patient_study)
        issuer = _line(patient, "IssuerOfPatientID")
        return cls(
            name=person_name(_line(patient, "PatientName")),
            patient_id=(_line(patient, "PatientID") or "none") + (f" ({issuer})" if issuer else ""),
            born=str(written_date(patient, "PatientBirthDate") or "not stated"),
            examined=str(written_date(patient, "StudyDate") or "not stated"),
            accession_number=_line(patient, "AccessionNumber") or "none",
            institution=" ".join(encoder.study.institution.split()),
        )


def person_name(name: str) -> str:
    """Write DICOM's FAMILY^GIVEN^MIDDLE as "FAMILY, GIVEN MIDDLE", in each script that it is given in."""
    scripts = (script.strip("^ ").replace("^", ", ", 1).replace("^", " ") for script in name.split("="))
    return " = ".join(filter(None, scripts)) or "No name"


def _line(patient: Dataset, keyword: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text(patient, keyword)[:200])
