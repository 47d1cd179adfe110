"""This module puts a study's audit rows into words, for its audit trail page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from typing import Any, Literal

from dicom_node.console.api.studies import AuditRow

Topic = Literal["views", "decisions", "images", "analysis", "deliveries"]

TITLES: dict[Topic, dict[str, str]] = {
    "views": {
        "study.viewed": "Viewed the study",
        "study.listed": "Saw it in a list",
        "report.downloaded": "Downloaded the report",
    },
    "decisions": {
        "review.entered": "Labelled images",
        "report.signed": "Signed the report",
        "study.marked": "Changed whether it is kept for training",
        "clinical.changed": "Changed its clinical data",
        "study.routed": "Routed the study",
        "study.retried": "Asked for another try",
        "study.resent": "Asked for the report to be sent again",
        "report.retracted": "Retracted reports",
        "study.discarded": "Discarded the study",
        "study.erased": "Erased a patient from the study",
        "study.exported": "Exported the study to a data set",
        "study.pulled": "Pulled the study from an archive",
    },
    "images": {
        "association.accepted": "Connected to the node",
        "image.stored": "Sent an image",
        "image.duplicate": "Sent an image again",
        "image.corrected": "Sent a corrected image",
        "image.restored": "Sent an image that the node had lost",
        "image.moved": "Sent one of its images in another patient's study",
        "image.damaged": "Found an image damaged",
        "study.corrected": "Corrected the patient's details",
        "study.held": "Held the study",
        "study.expired": "Let the study expire",
        "study.purged": "Deleted its files from the node",
    },
    "analysis": {
        "inference": "Analysed an image",
        "image.failed": "Gave up on an image",
        "order.changed": "Changed the ordered indication",
        "study.announced": "Announced other patient details, which await confirmation",
        "study.closed": "Stopped waiting for more images",
        "analysis.failed": "Failed to analyse the study",
        "analysis.postponed": "Put the analysis off",
        "study.failed": "Gave up on the analysis",
        "report.written": "Wrote a report",
        "report.rebuilt": "Wrote a lost report again",
    },
    "deliveries": {
        "association.opened": "Connected to a destination",
        "delivery.queued": "Queued results",
        "delivery.withheld": "Withheld results",
        "delivery.postponed": "Could not reach a destination",
        "delivery.stored": "Delivered a result",
        "delivery.committed": "Heard that the destination keeps a result",
        "delivery.refused": "Had a result refused",
        "result.damaged": "Found a result damaged",
        "study.delivered": "Finished the delivery",
        "study.incomplete": "Gave up on a delivery",
        "study.kept": "Kept the results on the node",
        "study.retracted": "Finished the retraction",
        "study.reconciled": "Compared the study with the PACS",
    },
}
"""Each action has its words here, under its topic. Any other action is shown as a decision, by its name."""
FIELD_WORDS = {"sop": "SOP", "uid": "UID", "sha256": "SHA-256", "ae": "AE", "tls": "TLS"}
NOTED_FIELDS = "reason", "destination", "address"


@dataclass(frozen=True)
class Entry:
    """An entry is one line of the page. It joins the rows that a machine wrote in one go."""

    topic: Topic
    title: str
    actor: str
    note: str
    rows: list[tuple[datetime, dict[str, str]]]
    """Each row has its time, and its details in words."""

    def mentions(self, text: str) -> bool:
        values = [value for _, details in self.rows for value in details.values()]
        return text.strip().casefold() in " ".join([self.title, self.actor, *values]).casefold()


def entries(events: Sequence[AuditRow]) -> Iterator[Entry]:
    """Yield the lines of a trail. Each view and each decision has a line, and so a time, of its own."""
    for _, group in groupby(events, _grouping_key):
        rows = list(group)
        first = rows[0]
        topic, title = _topic_and_title(first.action)
        notes = (str(first.detail[name]) for name in NOTED_FIELDS if first.detail.get(name))
        actor = first.actor.removeprefix("account ")
        yield Entry(topic, title, actor, next(notes, ""), [(row.at, _details(row)) for row in rows])


def _grouping_key(event: AuditRow) -> object:
    topic, _ = _topic_and_title(event.action)
    return event.id if topic in ("views", "decisions") else (event.action, event.actor)


def _topic_and_title(action: str) -> tuple[Topic, str]:
    for topic, titles in TITLES.items():
        if action in titles:
            return topic, titles[action]
    return "decisions", action.replace(".", " ").replace("_", " ").capitalize()


def _details(event: AuditRow) -> dict[str, str]:
    details = {"row": f"{event.id} ({event.action})"}
    for name, value in event.detail.items():
        if value is not None:
            details[" ".join(FIELD_WORDS.get(word, word) for word in name.split("_"))] = _in_words(value)
    return details


def _in_words(value: Any, separator: str = "\n") -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, dict):
        return separator.join(f"{name}: {_in_words(each, ', ')}" for name, each in value.items()) or "none"
    if isinstance(value, list):
        return separator.join(_in_words(each, ", ") for each in value) or "none"
    return str(value)
