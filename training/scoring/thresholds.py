"""This module defines what a bundle must reach to be validated, and checks its figures against that."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field

from dicom_node.clinical.spreadsheet import simplified
from dicom_node.errors import UserError
from dicom_node.ledger.validation_minimum import MIN_PATIENTS, UNMEASURED, proven
from dicom_node.settings.toml_file import explaining_faults, read_toml
from models.card import PUT_TOGETHER, Card, Figure

SCREEN = "Screening"
STAIN = "Stain"
IN_COLOUR_TABLE = " in the colour table"
"""A stain measure with this ending comes from training. Site cases give the same measure without it."""
COUNTS = {"biopsies per case"}
"""These measures are counts. Every other one lies between 0 and 1."""
TRAINING_ONLY = (
    "trained without it",
    "wrongly assessed",
    "stain withheld",
    "drawn instrument",
    "drawn inset",
)
"""No set of site cases can give a measure with one of these endings."""

Limits = dict[str, dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]]]


class Thresholds(BaseModel):
    """Thresholds give the fewest patients, and the limits by output and measure, for a validation to pass."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    patients: int = Field(ge=MIN_PATIENTS)
    at_least: Limits
    at_most: Limits = {}

    @classmethod
    def read(cls, path: Path, card: Card) -> Self:
        """Read a file of thresholds, and spell each output and measure as the card does."""
        remedy = "`scopenode models thresholds` writes a file to start from."
        with explaining_faults(f"Bad thresholds in {path}", remedy):
            written = cls.model_validate(read_toml(path))
        try:
            at_least = _spelt(written.at_least, card)
            at_most = _spelt(written.at_most, card)
        except ValueError as fault:
            raise UserError(f"Bad thresholds in {path}: {fault}.") from fault
        thresholds = cls(patients=written.patients, at_least=at_least, at_most=at_most)
        covered = {*at_least, *thresholds.left_out(card)}
        if missing := [output for output in (*card.outputs, SCREEN) if output not in covered]:
            raise UserError(
                f"{path} sets nothing under [at_least] for {' or '.join(missing)}. "
                f"Validation lifts 'research use' from all that {card.title} serves, so each needs one."
            )
        return thresholds

    @property
    def is_by_examination(self) -> bool:
        """Tell whether a least value is set for some measure of whole examinations."""
        return any(name.endswith("by examination") for limits in self.at_least.values() for name in limits)

    def left_out(self, card: Card) -> set[str]:
        """Return the separable outputs of a bundle for which these thresholds set nothing."""
        limited = {*self.at_least, *self.at_most}
        return {output for group in card.separable_outputs if limited.isdisjoint(group) for output in group}

    def checks(self, figures: Sequence[Figure]) -> list[dict[str, Any]]:
        """Return, for each limit, what is required, what was measured, and whether it is met."""
        measured = {(figure.output, figure.name): figure for figure in figures}
        return [
            _check(f"{output}, {name}", measured.get((output, name)), limit, at_least)
            for at_least, limits in ((True, self.at_least), (False, self.at_most))
            for output, measures in limits.items()
            for name, limit in measures.items()
        ]


def template(card: Card) -> str:
    """Return a file of thresholds to fill in.

    It suggests no values, because they follow from the clinical use and not from what the bundle reaches.
    """
    lines = [
        f"# Thresholds for {card.title}. Replace each ? that you need, and delete the other lines.",
        "# Each output, and Screening, needs one under at_least.",
        "# The worse end of the 95% interval must meet it.",
        "",
        f"patients = ?  # The fewest labelled patients to accept, from {MIN_PATIENTS}",
    ]
    if separable := [output for group in card.separable_outputs for output in group]:
        lines.insert(2, f"# These may go without, and then stay for research use: {'; '.join(separable)}.")
    for output, names in _measures(card).items():
        for side in "at_least", "at_most":
            if own := [name for name in names if _lower_is_better(name) == (side == "at_most")]:
                lines += ["", f'[{side}."{output}"]', *(f'"{name}" = ?' for name in own)]
    return "\n".join(lines)


def _lower_is_better(name: str) -> bool:
    words = *COUNTS, "Brier score", "false alarms", "passed as acetic"
    return any(word in name for word in words) or ("indeterminate" in name and "accuracy" not in name)


def _measures(card: Card) -> dict[str, list[str]]:
    measures: dict[str, list[str]] = {}
    for figure in card.figures:
        served = figure.output in (*card.outputs, SCREEN, STAIN) or figure.name in COUNTS
        if served and not figure.name.endswith(TRAINING_ONLY):
            names = measures.setdefault(figure.output, [])
            name = figure.name.removesuffix(PUT_TOGETHER).removesuffix(IN_COLOUR_TABLE)
            if name not in names:
                names.append(name)
    return measures


def _spelt(limits: Limits, card: Card) -> Limits:
    measures = _measures(card)
    spelt = dict[str, dict[str, float]]()
    for written_output, values in limits.items():
        output = _choose(written_output, list(measures))
        for written_name, value in values.items():
            name = _choose(written_name, measures[output])
            if value > 1 and name not in COUNTS:
                raise ValueError(f"{name} lies between 0 and 1, and is not {value:g}. Write 85% as 0.85")
            if spelt.setdefault(output, {}).setdefault(name, value) != value:
                raise ValueError(f"{output}, {name} is set twice")
    return spelt


def _choose(written: str, names: list[str]) -> str:
    for name in names:
        if simplified(name) == simplified(written):
            return name
    raise ValueError(f"{written[:60]!r} is not one of {', '.join(names)}")


def _check(measure: str, figure: Figure | None, limit: float, at_least: bool) -> dict[str, Any]:
    requirement = f"{measure} {'at least' if at_least else 'at most'} {limit:g}"
    if figure is None or not figure.patients:
        return {"requirement": requirement, "measured": UNMEASURED, "met": False}
    cap = proven(figure.patients)
    bound = min(figure.low, cap) if at_least else max(figure.high, 1 - cap)
    side = "lower" if at_least else "upper"
    return {
        "requirement": requirement,
        "measured": f"{figure.value:.3f}, {side} bound {bound:.3f}, from {figure.patients} patients",
        "met": bound >= limit if at_least else bound <= limit,
    }
