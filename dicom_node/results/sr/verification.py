"""This module writes the clinician's part of a signed SR, after IHE's AI Result Assessment."""

from collections.abc import Iterator

from highdicom import sr
from pydicom import Dataset
from pydicom.sr.coding import Code

from dicom_node.results import codes
from dicom_node.results.assessment import StudyAssessment
from dicom_node.results.sr import content
from dicom_node.results.verification import Verification


def observer_name(verification: Verification) -> str:
    """Return the signer's name as a DICOM Person Name, in which "\\", "=" and "^" are delimiters."""
    plain = verification.name.translate(str.maketrans("\\=^", "   "))
    family, _, given = (" ".join(part.split()) for part in plain.partition(","))
    return f"{family}^{given}"[:64] if given else f"{family[:63]}^"


def clinicians_assessment(study: StudyAssessment, verification: Verification) -> Iterator[Dataset]:
    """Yield the observer, the decision on the model's result, and all that the clinician entered."""
    person = sr.PersonObserverIdentifyingAttributes(observer_name(verification))
    yield from sr.ObserverContext(sr.CodedConcept.from_code(codes.PERSON), person)
    yield content.code(codes.ASSESSMENT_STATUS, codes.DECISIONS[verification.decision])
    for name, value in verification.entries.items():
        item = study.form.items.get(name)
        if item and (option := item.option(value)):
            anatomy = Code(*item.anatomy) if item.anatomy else None
            yield content.code(Code(*item.code), Code(*option.code), anatomy)
    for name, total in study.form.totals(verification.entries).items():
        score = study.form.scores[name]
        unit = Code(f"{{0:{score.maximum}}}", "UCUM", f"range: 0:{score.maximum}")
        yield content.score(Code(*score.code), total, unit)
    if verification.comment:
        yield content.text(codes.COMMENT, verification.comment)
