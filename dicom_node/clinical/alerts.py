"""Some clinical data matter whatever a model says, and so open a colposcopy's report."""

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
    sentences = []
    if clinical.cytology in ALARMING_CYTOLOGY:
        result = ALARMING_CYTOLOGY[clinical.cytology]
        sentences.append(f"ALERT: the cytology is {result}. Nothing in this report lowers that concern.")
    if clinical.zone == "3":
        sentences.append("ALERT: type 3 transformation zone. A lesion may lie in the canal, out of view.")
    return sentences
