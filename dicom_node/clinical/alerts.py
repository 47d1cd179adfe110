"""This module words the alerts that open a colposcopy's report, whatever a model says."""

from models.findings import Clinical, Cytology

ALARMING_CYTOLOGY: dict[Cytology, str] = {
    "ASC-H": "ASC-H",
    "HSIL": "HSIL",
    "SCC": "carcinoma",
    "AGC": "AGC (atypical glandular cells)",
    "AIS": "AIS (adenocarcinoma in situ)",
}
"""Where the images of a study disagree, the last of these that any states stands."""


def alerts(clinical: Clinical) -> list[str]:
    """Return a sentence for alarming cytology, and one for a type 3 transformation zone."""
    sentences = []
    if clinical.cytology in ALARMING_CYTOLOGY:
        result = ALARMING_CYTOLOGY[clinical.cytology]
        sentences.append(f"ALERT: the cytology is {result}. Nothing in this report lowers that concern.")
    if clinical.zone == "3":
        sentences.append("ALERT: type 3 transformation zone. A lesion may lie in the canal, out of view.")
    return sentences
