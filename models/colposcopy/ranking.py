"""This module chooses a case's biopsy sites from those that were found in its pictures."""

from models.findings import BiopsySite, Finding

MAX_SITES = 3

Findings = dict[int, Finding]
"""The key is a picture's place in the study, from 0."""


def with_ranked_sites(findings: Findings) -> Findings:
    """Keep a case's three most confident sites, from one picture of each stain.

    No hour of the clock is taken from both pictures.
    """
    candidates = [(index, site) for index, finding in findings.items() for site in finding.sites]
    pictures: dict[bool, int] = {}
    chosen: list[tuple[int, BiopsySite]] = []
    for index, site in sorted(candidates, key=lambda pair: pair[1].confidence, reverse=True):
        is_first_of_stain = pictures.setdefault(findings[index].traits["stain"] == "iodine", index) == index
        repeats = site.clock and any(other.clock == site.clock and place != index for place, other in chosen)
        if is_first_of_stain and not repeats and len(chosen) < MAX_SITES:
            chosen.append((index, site.model_copy(update={"rank": len(chosen) + 1})))
    return {
        index: finding.with_changes(sites=tuple(site for place, site in chosen if place == index))
        for index, finding in findings.items()
    }
