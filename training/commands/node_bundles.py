"""This module does what `scopenode models` asks of a node's bundles."""

import shutil
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from sqlalchemy.orm import Session

from dicom_node.commands.ledger_access import user
from dicom_node.errors import UserError
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.registry import bundle_store, bundles, shadow
from dicom_node.ledger.registry.bundles import ShadowSummary
from dicom_node.ledger.tables import InstalledBundle, Validation
from dicom_node.settings import Settings
from models.card import CARD_FILE, Bundle
from models.findings import percent
from models.plugins import PIPELINES, PipelineName
from training.bundle_files import patients_of, write_patients


class NodeBundles:
    """This class manages the bundles that are installed in a node.

    Each method that returns no bundle returns what to tell the user.
    """

    def __init__(self, settings: Settings, create: bool = False) -> None:
        self.ledger = Ledger(settings, create=create)
        self.spool = self.ledger.open_spool().root
        self.actor = user()
        with self.ledger.write() as session:
            for pipeline in PIPELINES:
                bundle_store.active(session, settings, pipeline, self.actor)

    def open(self, name: str) -> Bundle:
        """Return an installed bundle, with its files checked and its backbones on this machine."""
        with self.ledger.read() as session:
            checksum = bundles.find(session, name).checksum
        return bundle_store.ready(self.spool, checksum)

    def install(self, bundle: Bundle) -> str:
        card = bundle.card
        with self.ledger.read() as session:
            for other in bundles.installed(session):
                if other.title.casefold() == card.title.casefold() and other.checksum != bundle.checksum:
                    raise UserError(
                        f"Another bundle is installed as {card.title}, and reports must tell them apart. "
                        "Change the version in this one's card.json."
                    )
        bundle_store.share(self.spool, card.backbones)
        bundle_store.keep(self.spool, bundle)
        kept = replace(bundle, folder=bundle_store.folder(self.spool, bundle.checksum))
        write_patients(kept.folder, patients_of(bundle) | patients_of(kept))  # An export lists fewer.
        with self.ledger.write() as session:
            entry = bundles.register(session, bundle, self.actor)
            message = f"{card.title} is installed, {entry.status}."
            if bundles.active(session, card.pipeline) is entry:
                return f"{message} It is active."
            message += f" To serve it, run `scopenode models activate {card.name}:{card.version}`."
            return " ".join([message, *_losses(session, entry, "would")])

    def install_without(self, bundle: Bundle, outputs: Collection[str]) -> Bundle:
        """Install a copy of a bundle that does not serve some of its outputs, and return it."""
        with tempfile.TemporaryDirectory() as scratch:
            folder = shutil.copytree(bundle.folder, Path(scratch, "bundle"))
            card = bundle.card.without_outputs(outputs)
            (folder / CARD_FILE).write_text(card.model_dump_json(indent=2) + "\n", encoding="utf-8")
            copy = Bundle.open(folder)
            self.install(copy)
        return self.open(copy.checksum)

    def activate(self, name: str) -> str:
        checksum = self.open(name).checksum
        with self.ledger.write() as session:
            bundle = session.get_one(InstalledBundle, checksum)
            losses = _losses(session, bundle, "will")
            bundles.activate(session, bundle, self.actor)
            return " ".join([_now_active(bundle), *losses])

    def roll_back(self, pipeline: PipelineName) -> str:
        with self.ledger.write() as session:
            restored = bundles.roll_back(session, pipeline, self.actor)
            bundle_store.ready(self.spool, restored.checksum)  # A damaged bundle undoes the transaction.
            return _now_active(restored)

    def withdraw(self, name: str, reason: str) -> str:
        with self.ledger.write() as session:
            bundle = bundles.find(session, name)
            bundles.withdraw_validation(session, bundle, reason, self.actor)
            return f"{bundle.title} is for research use again. Reports that exist stay as they are."

    def start_shadow(self, name: str, past: int) -> str:
        checksum = self.open(name).checksum
        with self.ledger.write() as session:
            bundle = session.get_one(InstalledBundle, checksum)
            bundles.start_shadow(session, bundle, self.actor)
            earlier = f", and on {shadow.catch_up(session, bundle, past)} earlier ones" if past else ""
            return (
                f"{bundle.title} runs in shadow on each new {bundle.pipeline} study{earlier}. "
                f"`scopenode models show {bundle.title.replace(' ', ':')}` gives the comparison."
            )

    def stop_shadow(self, name: str) -> str:
        with self.ledger.write() as session:
            bundle = bundles.find(session, name)
            if name not in PIPELINES and not bundle.shadow:
                raise UserError(f"{bundle.title} does not run in shadow.")
            return f"{bundles.stop_shadow(session, bundle.pipeline, self.actor).title} has left the shadow."

    def overview(self) -> str:
        """List the bundles, each with the first figure of each output."""
        paragraphs = []
        with self.ledger.read() as session:
            for bundle in bundles.installed(session):
                first_figures = {figure.output: figure for figure in reversed(bundle.card.figures)}
                lines = [_heading(session, bundle)]
                lines += [f"  {first_figures[each]}" for each in bundle.card.outputs if each in first_figures]
                paragraphs.append("\n".join(lines))
        return "\n\n".join(paragraphs)

    def describe(self, name: str) -> str:
        """Describe a bundle's card, its validations and how it compares in shadow."""
        with self.ledger.read() as session:
            bundle = bundles.find(session, name)
            card = bundle.card
            summary = bundles.shadow_summary(session, bundle)
            sections = {
                _heading(session, bundle): [
                    f"Installed on {bundle.installed_at:%Y-%m-%d} by {bundle.installed_by}",
                    str(bundle_store.folder(self.spool, bundle.checksum)),
                    *_losses(session, bundle, "would"),
                ],
                "Serves": [f"{output}: {meaning}" for output, meaning in card.outputs.items()],
                "Limits": list(card.limits),
                "Figures": [card.method, *map(str, card.figures)],
            }
            for number, each in enumerate(bundle.validations, 1):
                state = "not finished" if each.state == "started" else each.state
                heading = f"Validation {number}, {each.started_at:%Y-%m-%d}, for {each.approver}: {state}"
                sections[heading] = describe_checks(each)
            if summary or bundle.shadow:
                sections["In shadow"] = list(_compared(summary)) if summary else ["No study yet."]
        return "\n\n".join("\n  ".join([heading, *lines]) for heading, lines in sections.items())


def describe_checks(validation: Validation) -> list[str]:
    """Return a line for each threshold of a validation, and one for the precision where it is on record."""
    lines = [
        f"{'met    ' if check['met'] else 'NOT MET'}  {check['requirement']}: {check['measured']}"
        for check in validation.checks
    ]
    if validation.checks and (precision := validation.checks[0].get("precision")):
        lines.append(f"The networks ran in {precision}.")
    return lines


def _heading(session: Session, bundle: InstalledBundle) -> str:
    role = "active" if bundles.active(session, bundle.pipeline) is bundle else "installed"
    role = "in shadow" if bundle.shadow else role
    return f"{bundle.pipeline}: {bundle.title} [{bundle.checksum[:12]}], {role}, {bundle.status}"


def _losses(session: Session, bundle: InstalledBundle, verb: str) -> list[str]:
    lost = bundles.lost_outputs(session, bundle)
    return [f"With it, new reports {verb} lack: {'; '.join(lost)}."] if lost else []


def _now_active(bundle: InstalledBundle) -> str:
    message = f"The {bundle.pipeline} pipeline now uses {bundle.title}, {bundle.status}."
    return (
        message if bundle.validation else f"{message} Its results go only to destinations that have opted in."
    )


def _compared(summary: ShadowSummary) -> Iterator[str]:
    yield f"Against {summary.against}, which is {'' if summary.against_active else 'no longer '}active"
    yield f"Studies compared: {summary.studies}, with a different answer: {summary.studies_differing}"
    if both := summary.assessed_by_both:
        agreed = percent(summary.agreed / both)
        yield f"Images that both assessed: {both} of {summary.images}, with the same call: {agreed}"
    yield f"Assessed only by that bundle: {summary.only_active}, only by this: {summary.only_candidate}"
    if summary.waiting:
        yield f"Studies waiting: {summary.waiting}"
    for fault, count in summary.faults.items():
        yield f"Studies not compared: {count} ({fault})"
    for run in summary.differences:
        yield f"Study {run.study_id}\n    active: {run.active_said}\n    this:   {run.candidate_said}"
