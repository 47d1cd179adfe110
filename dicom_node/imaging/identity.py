"""This module holds a patient's identity as an image states it, and the rules for comparing two."""

from dataclasses import asdict, dataclass, fields, replace
from enum import StrEnum
from typing import Self

DEMOGRAPHICS = ("name", "birth_date", "sex")
ISSUERS = ("issuer", "universal_issuer")


class Conflict(StrEnum):
    """A conflict is the reason why an image takes no part in its study's results."""

    PATIENT = "patient"
    DEMOGRAPHICS = "demographics"
    PIXELS = "pixels"
    MOVED = "moved"
    CORRECTED = "corrected"

    @property
    def sentence(self) -> str:
        """Return the conflict in words for a person."""
        return {
            Conflict.PATIENT: "two patients share this Study Instance UID",
            Conflict.DEMOGRAPHICS: (
                "two of name, birth date and sex changed, so two patients may share this Patient ID"
            ),
            Conflict.PIXELS: "two different images share a SOP Instance UID",
            Conflict.MOVED: "its images arrived again in another patient's study",
            Conflict.CORRECTED: "a correction replaced them",
        }[self]


@dataclass(frozen=True)
class Identity:
    """An identity holds the values by which a PACS files an image. A value that is not stated is empty."""

    patient_id: str = ""
    issuer: str = ""
    """It comes from Issuer of Patient ID."""
    universal_issuer: str = ""
    """It comes from the Universal Entity ID among the issuer's qualifiers."""
    name: str = ""
    birth_date: str = ""
    sex: str = ""
    accession_number: str = ""

    def differences(self, other: Self) -> list[str]:
        """List the fields that differ, including those that only one of the two states."""
        return [
            each.name for each in fields(self) if self._normalised(each.name) != other._normalised(each.name)
        ]

    def conflict_with(self, other: Self) -> Conflict | None:
        """Return why the two may be different people, or None if one at most corrects the other."""
        different = set(self.differences(other))
        contradicting = {name for name in different if self._normalised(name) and other._normalised(name)}
        if "patient_id" in different or (not self.patient_id and "name" in different):
            return Conflict.PATIENT
        # An issuer that one names locally and the other universally cannot be shown to be the same.
        unrelated_issuers = self.stated_issuer and other.stated_issuer and different >= set(ISSUERS)
        if contradicting.intersection(ISSUERS) or unrelated_issuers:
            return Conflict.PATIENT
        if len(different.intersection(DEMOGRAPHICS)) > 1 and contradicting.intersection(DEMOGRAPHICS):
            return Conflict.DEMOGRAPHICS
        return None

    def completed_by(self, earlier: Self, names: tuple[str, ...] | None = None) -> Self:
        """Fill this identity's empty fields, or those of them that are named, from an earlier one."""
        empty = [name for name in names or asdict(self) if not self._normalised(name)]
        return replace(self, **{name: getattr(earlier, name) for name in empty})

    @property
    def stated_issuer(self) -> str:
        """Return the issuer's local name, or else its universal one."""
        return self.issuer or self.universal_issuer

    def _normalised(self, field: str) -> str:
        """Return a field for comparison. Devices differ in a name's case and in its empty components."""
        value: str = getattr(self, field)
        if field != "name":
            return value
        return "=".join(group.rstrip("^ ") for group in value.casefold().split("=")).rstrip("=")
