"""This module writes the sentences of a colposcopy's headline."""

from collections.abc import Collection, Mapping

from models.colposcopy.classifier import STAINS
from models.colposcopy.outputs import HSIL_SITES, area_output, area_words
from models.findings import NO_MODEL, Finding, counted

MAY_PRECEDE_ACID = "Not assessed for lesions: it may precede the acetic acid"
NOT_OUTLINED = f"Not assessed for outlines: {NO_MODEL}"
IMAGES = {"acetic": "acetic-acid image", "iodine": "iodine image"}


def outlines(findings: Mapping[int, Finding], outputs: Collection[str]) -> str:
    """Say in how many images of each stain a lesion was outlined, and what that does not tell."""
    sentences = []
    for stain in STAINS:
        calls = [each.positive for each in findings.values() if each.traits["stain"] == stain]
        if calls and area_output(stain, outputs) in outputs:
            images = counted(len(calls), IMAGES[stain])
            opening, within = area_words(stain, outputs)
            found = f"{opening} outlined in {sum(map(bool, calls))} of {images}."
            sentences.append(found if any(calls) else f"No {within} outlined in {images}.")
    if not sentences:
        learnt = " or ".join(IMAGES[stain] for stain in STAINS if area_output(stain, outputs) in outputs)
        reason = f"no usable {learnt}" if learnt else NO_MODEL
        return f"Lesion outlines: not assessed ({reason})."
    for index, finding in findings.items():
        if finding.statement == MAY_PRECEDE_ACID:
            sentences.append(f"Image {index + 1} may precede the acetic acid, and was not examined.")
    if any(each.positive for each in findings.values()):
        return " ".join([*sentences, "An outline tells nothing about grade or cancer."])
    return " ".join([*sentences, "This tells nothing about grade or cancer, and does not exclude disease."])


def biopsy_sites(findings: Mapping[int, Finding], outputs: Collection[str]) -> str:
    """List the biopsy sites by rank. Say nothing if no detector has looked for any."""
    ranked = sorted((site.rank, index, site) for index, each in findings.items() for site in each.sites)
    if ranked:
        places = "; ".join(f"image {index + 1} {site.place}" for _, index, site in ranked)
        return f"Sites to consider for biopsy: {places}."
    searched = {each.traits["stain"] for each in findings.values()}
    if any(stain in searched and HSIL_SITES[stain] in outputs for stain in STAINS):
        return "The model marked no biopsy site, which is no reason to omit a biopsy."
    return ""
