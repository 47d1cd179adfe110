"""This module defines a colposcopy's clinical data, and reads them from written values and from headers."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from functools import lru_cache
from typing import Any, NamedTuple

from pydicom import Dataset

from dicom_node.clinical import hpv, vocabulary
from dicom_node.clinical.alerts import ALARMING_CYTOLOGY
from dicom_node.clinical.headings import HPV_PREFIX, columns_of, field_of
from dicom_node.imaging.headers import items, text, written_date
from dicom_node.settings.laboratory import Histology, Laboratory
from models.findings import Clinical

PARSERS: dict[str, Callable[[str], Any]] = {
    "cytology": vocabulary.CYTOLOGY,
    "zone": vocabulary.ZONE,
    "histology": vocabulary.HISTOLOGY,
}
FIELDS = ("hpv", *PARSERS)
DASHES = {"-", "\u2013", "\u2014", "\u2212"}
DEFAULTS = Laboratory()


class Record(Clinical):
    """A record holds a study's clinical data, its HPV genotypes and its histology.

    Models learn to predict the histology, so it is never one of their inputs.
    """

    hpv_genotypes: tuple[str, ...] = ()
    """These high-risk types were found. "other" is any but 16 and 18."""
    histology: Histology | None = None

    @property
    def inputs(self) -> Clinical:
        """Return the values that a model may read."""
        return Clinical(**self.model_dump(include=set(Clinical.model_fields)))

    @property
    def stated(self) -> dict[str, Any]:
        """Return the known values. Genotypes go with their HPV result, so that a later one replaces both."""
        known = {name: value for name in FIELDS if (value := getattr(self, name))}
        return known | ({"hpv_genotypes": self.hpv_genotypes} if self.hpv else {})

    @property
    def summary(self) -> str:
        """Return the known values in words, for a list."""
        genotypes = f" ({', '.join(self.hpv_genotypes)})" if self.hpv_genotypes else ""
        words = {"hpv": f"HPV {self.hpv}{genotypes}"}
        return ", ".join(
            words.get(name, f"{name} {value}") for name in FIELDS if (value := getattr(self, name))
        )


class HeaderValues(NamedTuple):
    """These are the clinical data that a study's images state."""

    record: Record
    not_understood: list[str]
    """Each names a value and quotes its wording."""


def combined[Values: Clinical](earlier: Values, later: Values) -> Values:
    """Return the earlier values, overridden by each later one that is known."""
    known = later.stated if isinstance(later, Record) else later.model_dump(exclude_none=True)
    return earlier.model_copy(update=known)


def parse_record(written: Mapping[str, str], laboratory: Laboratory = DEFAULTS) -> Record:
    """Parse the values of one row. One that is not understood raises ValueError.

    The keys are "hpv", "cytology", "zone" and "histology", and "hpv 16" and the like for single genotypes.
    """
    values = {}
    verdicts: list[hpv.Verdict] = []
    for column, wording in written.items():
        if name := field_of(column):
            own = getattr(laboratory, name)
            parsed = _parsed(column, translated(wording, own) if own else wording)
            if name == "hpv":
                verdicts += parsed
            else:
                values[name] = parsed
    status, genotypes = hpv.result_of(verdicts)
    return Record(hpv=status, hpv_genotypes=genotypes, **values)


def lesion_grade(written: str) -> Histology | None:
    """Parse the grade of an outlined lesion. Cancer counts as HSIL, since both call for a biopsy."""
    histology = vocabulary.HISTOLOGY(written)
    if histology == "not biopsied":
        return None
    return "HSIL" if histology == "cancer" else histology


def from_headers(
    headers: Iterable[Dataset], patient: Dataset | None = None, laboratory: Laboratory = DEFAULTS
) -> Clinical:
    """Return the models' inputs among what the images state."""
    return read_headers(headers, patient, laboratory).record.inputs


def read_headers(
    headers: Iterable[Dataset], patient: Dataset | None = None, laboratory: Laboratory = DEFAULTS
) -> HeaderValues:
    """Read what the images state. Where they disagree it is unknown, but what raises an alert stands.

    The birth date of `patient` overrides theirs, since a correction may have reached only some of them.
    """
    seen: dict[str, set[Any]] = defaultdict(set)
    genotypes: set[str] = set()
    not_understood = set()
    for header in headers:
        seen["age"].add(_age(header, patient or header))
        for name, written in _acquisition_context(header, laboratory):
            try:
                record = parse_record(written, laboratory)
            except ValueError:
                not_understood.add(f'{name} "{", ".join(written.values())[:80]}"')
            else:
                seen[name].add(getattr(record, name))
                genotypes.update(record.hpv_genotypes)
    if alarming := [result for result in ALARMING_CYTOLOGY if result in seen["cytology"]]:
        seen["cytology"] = {alarming[-1]}
    if "3" in seen["zone"]:
        seen["zone"] = {"3"}
    known = {name: values - {None} for name, values in seen.items()}
    agreed: dict[str, Any] = {name: values.pop() for name, values in known.items() if len(values) == 1}
    if agreed.get("hpv"):
        agreed["hpv_genotypes"] = sorted(genotypes)
    return HeaderValues(Record(**agreed), sorted(not_understood))


def translated(wording: str, own: Mapping[str, str]) -> str:
    """Return the standard word for one of the site's own wordings, and any other wording as it is."""
    plain = vocabulary.plain(wording)
    return next((value for each, value in own.items() if vocabulary.plain(each) == plain), wording)


@lru_cache(maxsize=4096)  # An export repeats a few wordings many times.
def _parsed(column: str, wording: str) -> Any:
    if column in PARSERS:
        return PARSERS[column](wording)
    return hpv.verdicts(wording, column.removeprefix(HPV_PREFIX) if column != "hpv" else hpv.ANY_TYPE)


def _acquisition_context(header: Dataset, laboratory: Laboratory) -> list[tuple[str, dict[str, str]]]:
    """List the results among the Acquisition Context items. The items for HPV's types make one result."""
    results = []
    hpv_items: dict[str, list[str]] = defaultdict(list)
    for item in items(header, "AcquisitionContextSequence"):
        concepts = [text(code, "CodeMeaning")[:200] for code in items(item, "ConceptNameCodeSequence")]
        coded = [text(code, "CodeMeaning") for code in items(item, "ConceptCodeSequence")]
        value = " ".join(coded) or text(item, "TextValue") or text(item, "NumericValue")
        for column in columns_of(concepts, laboratory):
            if field_of(column) == "hpv":
                hpv_items[column].append(value)
            elif column in ("cytology", "zone"):
                results.append((column, {column: value}))
    written = {column: ", ".join(dict.fromkeys(values)) for column, values in hpv_items.items()}
    if "+" not in written.values():  # Only beside "+" is a dash a result.
        written = {column: value for column, value in written.items() if value not in DASHES}
    return [*results, ("hpv", written)]


def _age(header: Dataset, patient: Dataset) -> int | None:
    born = written_date(patient, "PatientBirthDate")
    examined = written_date(header, "StudyDate")
    if born and examined and date(1901, 1, 1) < born <= examined:  # Earlier dates are placeholders.
        is_before_birthday = (examined.month, examined.day) < (born.month, born.day)
        return examined.year - born.year - is_before_birthday
    years = re.fullmatch(r"(\d{1,3})Y?", text(header, "PatientAge").upper())
    return int(years[1]) if years and 0 < int(years[1]) <= 120 else None
