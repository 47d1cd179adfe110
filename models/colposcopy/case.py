"""This module answers for a whole colposcopy.

It picks the best picture of each stain, ranks the biopsy sites, and classifies the case.
"""

from collections.abc import Collection, Sequence

from models.colposcopy import wording
from models.colposcopy.classifier import CLINICAL_INPUTS, STAINS, CaseClassifier
from models.colposcopy.outputs import HSIL_SITES, LSIL, TARGETS, area_output
from models.colposcopy.ranking import Findings, with_ranked_sites
from models.findings import NO_MODEL, Clinical, Finding, Outcome, Stain, Summary, percent


def conclude_case(
    outcomes: Sequence[Outcome],
    clinical: Clinical,
    classifier: CaseClassifier | None,
    outputs: Collection[str],
) -> Summary:
    """Summarise a colposcopy, and name each question that the bundle's `outputs` leave open."""
    findings = {index: each for index, each in enumerate(outcomes) if isinstance(each, Finding)}
    findings = with_ranked_sites(findings)
    best = _best_of_each_stain(findings)
    areas = {stain: area_output(stain, outputs) for stain in STAINS}
    targets = [target for target in TARGETS if target in outputs]
    not_assessed = {
        name: NO_MODEL for name in [LSIL, *areas.values(), *HSIL_SITES.values()] if name not in outputs
    }
    for stain in set(STAINS) - best.keys():
        for name in {areas[stain], HSIL_SITES[stain]}.intersection(outputs):
            not_assessed[name] = f"no usable {stain} image"
    if set(HSIL_SITES.values()).isdisjoint(outputs):
        not_assessed["Biopsy sites"] = NO_MODEL

    statement = f"{wording.outlines(findings, outputs)} {wording.biopsy_sites(findings, outputs)}".strip()
    summary = Summary(statement, [findings.get(index, each) for index, each in enumerate(outcomes)])
    if classifier and (reason := classifier.reason_to_decline(list(best), clinical)):
        not_assessed |= dict.fromkeys(targets, reason)
        summary = summary.with_changes(
            statement=f"Probability of LSIL or worse: not assessed, as {reason}. {statement}"
        )
    if not classifier or LSIL in not_assessed:
        return summary.with_changes(
            details=[f"Clinical data, which no model used: {_described(clinical, CLINICAL_INPUTS)}."],
            not_assessed=dict(sorted(not_assessed.items())),
        )

    used = {stain: best[stain] for stain in classifier.encoders if stain in best}
    embeddings = {stain: findings[index].notes["embedding"] for stain, index in used.items()}
    probabilities = classifier.probabilities(embeddings, clinical)
    sentences = [_probability_sentence(classifier, target, probabilities[target]) for target in targets]
    inputs = [
        f"{stain} image {used[stain] + 1}" if stain in used else f"no {stain} image"
        for stain in classifier.encoders
    ]
    if learnt := [name for name in CLINICAL_INPUTS if name in classifier.inputs]:
        inputs.append(_described(clinical, learnt))
    details = [f"Inputs used: {', '.join(inputs)}."]
    if unused := [name for name in CLINICAL_INPUTS if name not in learnt]:
        details.append(f"Clinical data, which no model used: {_described(clinical, unused)}.")
    return summary.with_changes(
        statement=" ".join([*sentences, summary.statement]),
        measurements={TARGETS[target].measurement: probabilities[target] for target in targets},
        details=details,
        not_assessed=dict(sorted(not_assessed.items())),
    )


def _probability_sentence(classifier: CaseClassifier, target: str, probability: float) -> str:
    sentence = f"Probability of {TARGETS[target].wording}: {percent(probability)}"
    if (threshold := classifier.threshold(target)) is None:
        return f"{sentence}."
    side = "at or above" if probability >= threshold else "below"
    return f"{sentence}, {side} the threshold of {percent(threshold)}."


def _described(clinical: Clinical, inputs: Collection[str]) -> str:
    values = clinical.described()
    names = [CLINICAL_INPUTS[each] for each in inputs]
    return ", ".join(f"{name} {values[name] or 'unknown'}" for name in names)


def _best_of_each_stain(findings: Findings) -> dict[Stain, int]:
    """Return the place of each stain's sharpest picture."""
    by_sharpness = sorted(findings, key=lambda index: findings[index].notes["sharpness"])
    return {
        stain: index for index in by_sharpness for stain in STAINS if findings[index].traits["stain"] == stain
    }
