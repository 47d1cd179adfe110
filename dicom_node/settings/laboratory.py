"""This module defines the settings for laboratory data."""

from typing import Literal

from pydantic import Field, field_validator

from dicom_node.settings.peers import Table
from models.findings import Cytology, Hpv, Zone

Histology = Literal["not biopsied", "normal", "LSIL", "HSIL", "cancer"]
"""The values stand in rising order of severity."""
Unknown = Literal["unknown"]
Column = Literal[
    "patient ID",
    "issuer",
    "accession number",
    "sample date",
    "status",
    "hpv",
    "hpv 16",
    "hpv 18",
    "hpv other",
    "hpv genotypes",
    "cytology",
    "zone",
    "histology",
]


class Laboratory(Table):
    """This table says how a laboratory's results are read and matched with studies."""

    sample_days: int = Field(365, ge=0, le=3650)
    """An HPV or cytology sample counts for a colposcopy up to this many days later."""
    histology_days: int = Field(90, ge=0, le=3650)
    """A biopsy counts for the last colposcopy up to this many days earlier."""
    issuer: str = ""
    """This is the Issuer of Patient ID of a result that names none."""
    date_order: Literal["day first", "month first"] | None = None
    encoding: str | None = None
    columns: dict[str, Column | Literal["ignore"]] = Field(default_factory=dict)
    """These are the site's own headings, concept names of header items, and HL7 codes of tests."""
    hpv: dict[str, Hpv | Unknown] = Field(default_factory=dict)
    cytology: dict[str, Cytology | Unknown] = Field(default_factory=dict)
    zone: dict[str, Zone | Unknown] = Field(default_factory=dict)
    histology: dict[str, Histology | Unknown] = Field(default_factory=dict)

    @field_validator("zone", mode="before")
    @classmethod
    def _types_as_text(cls, wordings: object) -> object:
        if not isinstance(wordings, dict):
            return wordings
        return {wording: str(zone) for wording, zone in wordings.items()}
