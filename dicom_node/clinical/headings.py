"""This module recognises what a laboratory's column, or a header item's concept name, is about."""

from collections.abc import Sequence

from dicom_node.clinical import hpv
from dicom_node.clinical.spreadsheet import find_columns, simplified
from dicom_node.settings.laboratory import Laboratory

HPV_PREFIX = "hpv "
"""Each HPV column is named by this prefix and the types that it is about."""
_CURRENT_RESULT = (
    r"(?!.*(date|datum|vaccin|previous|prior|history|comment|adequa|logist|taker|due|recall|papilloma))"
    r"(?!.*(no|nr|number|id|done|taken|performed|requested|method|lab|laboratory)$)"
)
"""This lookahead rules out headings such as "Previous cytology" and "Histology no."."""
_SAMPLE = "(sampl(e|ing|ed)|specimen|collect(ion|ed)|taken|test)+"


def _date_of(subject: str) -> str:
    return f"({subject})(date(time)?|on|at)|date(of)?({subject})"


HEADINGS = {
    "accession number": [
        "accession(number|no|nr)",
        "accession",
        "accno",
        "(lab|sample|specimen)(number|no|id)",
    ],
    "patient ID": ["patientid", "patid", "pid", "mrn", "patient(number|no)", "hospital(number|no)"],
    "issuer": ["(patientid)?issuer(ofpatientid)?|assigningauthority"],
    "hpv date": [_date_of(f"(hr)?hpv({_SAMPLE})?")],
    "cytology date": [_date_of(f"(cytology|pap|smear)({_SAMPLE})?")],
    "histology date": [_date_of("biopsy"), _date_of(f"histology({_SAMPLE})?")],
    "sample date": [
        f"{_date_of(_SAMPLE)}|collected|sampled|(entnahme|abnahme)datum",
        "date|datum",
        f"{_date_of('received|receipt')}|received",
        _date_of("result|report(ed)?"),
    ],
    "status": ["(result|report)status", "status"],
    "histology": ["(histology|histo|biopsy)(result|diagnosis)?", f"{_CURRENT_RESULT}.*histo.*"],
    "cytology": ["(cytology|pap)(result)?", f"{_CURRENT_RESULT}.*([cz]yto|pap|smear|bethesda|tct).*|lbc"],
    "zone": ["(transformationzone|tz|zone)(type)?", f"{_CURRENT_RESULT}.*(transformation|tz$).*"],
}


def columns_of(headings: Sequence[str], laboratory: Laboratory) -> dict[str, list[int]]:
    """Find the headings of each column. A heading that the settings name comes before all others."""
    own = {simplified(heading): column for heading, column in laboratory.columns.items()}
    named: dict[str, list[int]] = {}
    recognised: dict[str, list[int]] = {}
    others = [""] * len(headings)
    for index, heading in enumerate(headings):
        if column := own.get(simplified(heading)):
            named.setdefault(HPV_PREFIX + hpv.ANY_TYPE if column == "hpv" else column, []).append(index)
        elif subject := hpv.subject_of(heading):
            recognised.setdefault(HPV_PREFIX + subject, []).append(index)
        else:
            others[index] = heading
    named.pop("ignore", None)
    # "HPV test" may name the assay, if it stands beside "HPV result".
    overall = recognised.get(HPV_PREFIX + hpv.ANY_TYPE, [])
    if results := [index for index in overall if simplified(headings[index]).endswith(("hpv", "result"))]:
        recognised[HPV_PREFIX + hpv.ANY_TYPE] = results
    return find_columns(others, HEADINGS) | recognised | named


def field_of(column: str) -> str | None:
    """Return the clinical value that a column holds, or None for a column such as an ID or a date."""
    if column.startswith(HPV_PREFIX) and column not in HEADINGS:
        return "hpv"
    return column if column in ("hpv", "cytology", "zone", "histology") else None
