"""This program runs a bundle as a worker would, and compares its answers with float32 on the CPU.

`scopenode doctor` runs it as `python -m workers.check_bundle PIPELINE BUNDLE STILLS`, because the node itself
never imports torch. The last line that it prints has a verdict and a sentence, as JSON.
"""

import json
import logging
import sys
from collections.abc import Sequence
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch

from dicom_node.ledger.registry import bundle_store
from dicom_node.settings import Settings
from models.card import Bundle, BundleError, check_installed, copy_backbones
from models.errors import ScopeNodeError
from models.findings import Clinical, Finding, Mask, NotAssessed, Outcome, counted
from models.pipeline import Pipeline
from models.plugins import PipelineName
from models.runtime import Runtime
from models.screen import Screen
from workers.analyst import Analyst

# These are the bounds of "Agreement with float32" in docs/speed.md.
MAX_CHANGE = 0.02
MIN_DICE = 0.98
MASK_SHAPE = (400, 600)
CLINICAL = Clinical(age=40, hpv="positive", cytology="ASC-US", zone="1")
"""Every case classifier answers for these values."""
REMEDY = 'Set precision = "float32" or, failing that, device = "cpu".'


class Verdict(NamedTuple):
    """A verdict says how a check ended. "unavailable" means that this machine lacks a device or backbone."""

    kind: Literal["passed", "inconclusive", "unavailable", "failed"]
    sentence: str


class Answers(NamedTuple):
    """These are a bundle's answers for some stills, on one device and in one precision."""

    outcomes: list[Outcome]
    unscreened: set[int]
    """The stills at these places were assessed only once the screen's limits were lifted."""
    study_measurements: dict[str, float]


def check(settings: Settings, pipeline: PipelineName, folder: Path, stills: Sequence[Path]) -> Verdict:
    """Run the bundle in `folder` on the device and in the precision of the settings, and judge it."""
    backbones = Bundle.open(folder, pipeline).card.backbones
    try:
        runtime = Runtime.from_settings(settings)
        missing = [each for each in backbones if not each.path.is_file()]
        copy_backbones(missing, source=bundle_store.backbones(settings.spool))
        check_installed(backbones)
    except ScopeNodeError as error:
        return Verdict("unavailable", str(error))

    # The models warn where they do without a CUDA graph or the GPU's decoder, which only costs speed.
    warnings = BufferingHandler(capacity=100)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("models").addHandler(warnings)
    try:
        kind, sentence = _compare(runtime, pipeline, folder, stills)
    finally:
        logging.getLogger("models").removeHandler(warnings)
    remarks = dict.fromkeys(record.getMessage() for record in warnings.buffer)
    return Verdict(kind, " ".join([sentence, *remarks]))


def _compare(runtime: Runtime, pipeline: PipelineName, folder: Path, stills: Sequence[Path]) -> Verdict:
    place = f"on {_device_name(runtime.device)} in {runtime.precision_name}"
    try:
        found = answers(Analyst(pipeline, folder, runtime=runtime), stills)
    except FloatingPointError as error:
        return Verdict("failed", f'It ran {place}, but {error}. Set precision = "bfloat16".')
    is_reference = runtime.device.type == "cpu" and runtime.precision == torch.float32
    if is_reference:
        return judge(place, found, None)
    reference = Runtime.create("cpu", "float32", runtime.threads)
    return judge(place, found, answers(Analyst(pipeline, folder, runtime=reference), stills))


def answers(analyst: Analyst, stills: Sequence[Path]) -> Answers:
    """Assess the stills. Those that the screen declines are assessed again, so that every network runs."""
    if not (model := analyst.model):
        raise BundleError(analyst.fault)
    model.warm_up()
    outcomes = [frame.outcome for [frame] in analyst.assess(stills)]
    declined = [index for index, each in enumerate(outcomes) if isinstance(each, NotAssessed)]
    if isinstance(model, Pipeline):
        _lift_limits(model.screen)
        for index, [frame] in zip(declined, analyst.assess([stills[at] for at in declined]), strict=True):
            outcomes[index] = frame.outcome
    unscreened = {index for index in declined if isinstance(outcomes[index], Finding)}
    return Answers(outcomes, unscreened, model.summarise(outcomes, CLINICAL).measurements)


def judge(place: str, found: Answers, expected: Answers | None) -> Verdict:
    """Compare answers with those of float32 on the CPU. Without `expected`, they are those themselves."""
    calls = _calls(found)
    if expected and (differing := np.not_equal(calls, _calls(expected)).sum()):
        return Verdict(
            "failed",
            f"It ran {place}, and its call differs from that of float32 on the CPU for {differing} of "
            f"{len(calls)} generated stills. {REMEDY}",
        )
    reasons = [each.reason for each in found.outcomes if isinstance(each, NotAssessed)]
    if len(reasons) == len(calls):
        return Verdict(
            "inconclusive",
            f"It loads {place}, but declines generated stills ({reasons[0]}), so nothing was compared.",
        )
    ran = f"It assessed {counted(len(calls) - len(reasons), 'generated still')} {place}"
    if found.unscreened:
        ran += f" ({len(found.unscreened)} only with its screen set aside)"
    values = _values(found)
    if not np.isfinite(values).all():
        return Verdict("failed", f"{ran}, and gave values that are not numbers. {REMEDY}")
    if not expected:
        return Verdict("passed", f"{ran}. That is the reference, so there is nothing to compare.")

    change = np.abs(np.subtract(values, _values(expected))).max(initial=0)
    measured = f"values differ by up to {change:.3f} ({MAX_CHANGE} is allowed)"
    dice = _pooled_dice(found.outcomes, expected.outcomes)
    if dice is not None:
        measured += f", and outlines have a Dice of {dice:.3f} ({MIN_DICE} is needed)"
    if change <= MAX_CHANGE and (dice is None or dice >= MIN_DICE):
        return Verdict("passed", f"{ran}, and agrees with float32 on the CPU: {measured}.")
    return Verdict("failed", f"{ran}, and disagrees with float32 on the CPU: {measured}. {REMEDY}")


@torch.inference_mode()
def _lift_limits(screen: Screen) -> None:
    """Let a screen pass every picture whose features are numbers."""
    screen.min_sharpness.fill_(0)
    screen.max_distance.fill_(torch.inf)
    screen.other_anatomy.bias.fill_(-torch.inf)


def _calls(given: Answers) -> list[str]:
    """Describe each still's outcome but for its numbers. Equal calls have the same kinds of numbers."""
    calls = []
    for index, outcome in enumerate(given.outcomes):
        if isinstance(outcome, Finding):
            screened = index not in given.unscreened
            # A measurement is held to its own bound, within which it may still cross a threshold.
            call = list(outcome.measurements) or outcome.positive
            calls.append(repr([screened, call, bool(outcome.sites)]))
        else:
            calls.append(outcome.reason)
    return calls


def _values(given: Answers) -> list[float]:
    """List the probabilities and shares. Of a still's biopsy sites only the best counts, as ties may swap."""
    values = list(given.study_measurements.values())
    for outcome in given.outcomes:
        if isinstance(outcome, Finding):
            values += outcome.measurements.values()
            values.append(max((site.confidence for site in outcome.sites), default=0))
    return values


def _pooled_dice(found: Sequence[Outcome], expected: Sequence[Outcome]) -> float | None:
    """Return the Dice of all outlines together, or None if there are none."""
    first, second = (np.stack([_mask(each) for each in side]) for side in (found, expected))
    outlined = first.sum() + second.sum()
    return float(2 * (first & second).sum() / outlined) if outlined else None


def _mask(outcome: Outcome) -> Mask:
    if isinstance(outcome, Finding) and outcome.region:
        return outcome.region.mask(*MASK_SHAPE)
    return np.zeros(MASK_SHAPE, bool)


def _device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "the CPU"


if __name__ == "__main__":
    name, bundle_folder, stills_folder = sys.argv[1:]
    try:
        verdict = check(Settings.load(), name, Path(bundle_folder), sorted(Path(stills_folder).iterdir()))
    except ScopeNodeError as error:
        verdict = Verdict("failed", str(error))
    print(json.dumps(verdict))
