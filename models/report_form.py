"""A report form holds the clinic's own terms, which a clinician enters when signing a report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from models.codes import Code
from models.errors import ScopeNodeError
from models.findings import Summary

Entries = Mapping[str, int | str]
"""Entries hold the value of each item that was filled in, by the item's name."""


class FormError(ScopeNodeError):
    """A form's entries are not among its options, or contradict each other."""


class Option(NamedTuple):
    """An option is one value of an item. Its code's meaning is the text that readers see."""

    value: int | str
    code: Code


class Item(NamedTuple):
    """An item is one line of a report form, whose options run from the least to the most severe."""

    title: str
    code: Code
    options: Sequence[Option]
    section: str
    anatomy: Code | None = None
    """The SR gives this as the item's finding site."""
    in_headline: bool = False
    is_compared: bool = False
    """If true, the item is shown beside its value at the patient's earlier examination."""
    follows: Sequence[str] = ()
    """When one of these items is changed, the page has `reconcile` work this one out again."""

    def option(self, value: int | str) -> Option | None:
        return next((option for option in self.options if option.value == value), None)


class Score(NamedTuple):
    """A score is the sum of some numeric items. It is worked out once all of them are filled in."""

    code: Code
    items: Sequence[str]
    maximum: int


@dataclass(frozen=True, kw_only=True)
class ReportForm:
    """A report form lists what a clinician can enter for one kind of examination."""

    items: Mapping[str, Item] = field(default_factory=dict)
    scores: Mapping[str, Score] = field(default_factory=dict)
    model_entries: Callable[[Summary], Entries] = lambda summary: {}
    """This fills in the items that the model has answered."""
    main_item: str | None = None
    """This item is the model's own question, so that filling it in where the model could not amends it."""
    reconcile: Callable[[Entries], Entries] = lambda entries: entries
    """This adds what the entries imply, and raises `FormError` if they contradict each other."""

    def checked(self, entries: Entries) -> Entries:
        """Return the entries with all that they imply, in the form's order, or raise `FormError`."""
        for name, value in entries.items():
            if name not in self.items:
                raise FormError(f"There is no item {name}. The items are: {', '.join(self.items) or 'none'}.")
            if not self.items[name].option(value):
                values = ", ".join(str(option.value) for option in self.items[name].options)
                raise FormError(f"{name} must be one of: {values}.")
        for score in self.scores.values():
            missing = [self.items[name].title.lower() for name in score.items if name not in entries]
            if 0 < len(missing) < len(score.items):
                raise FormError(f"The {score.code.meaning} needs all its items. Add: {', '.join(missing)}.")
        complete = self.reconcile(entries)
        return {name: complete[name] for name in self.items if name in complete}

    def amends(self, entries: Entries, summary: Summary) -> bool:
        """Tell whether entries differ from the model's answer. Filling in what it left open does not."""
        answered = self.model_entries(summary)
        return any(entries.get(name) != answered.get(name) for name in [*answered, self.main_item] if name)

    def totals(self, entries: Entries) -> dict[str, int]:
        """Return each score whose items are all filled in."""
        return {
            name: sum(int(entries[item]) for item in score.items)
            for name, score in self.scores.items()
            if all(item in entries for item in score.items)
        }

    def in_words(self, entries: Entries) -> dict[str, tuple[str, str]]:
        """Return the title and the text of each entry and score, by its name."""
        words = {}
        for name, item in self.items.items():
            if name in entries and (option := item.option(entries[name])):
                words[name] = item.title, option.code.meaning
        for name, total in self.totals(entries).items():
            words[name] = self.scores[name].code.meaning, f"{total} of {self.scores[name].maximum}"
        return words

    def is_main(self, name: str) -> bool:
        """Tell whether an item or score belongs in the report's headline."""
        return name in self.scores or self.items[name].in_headline


def graded(code: Code, meanings: Sequence[str]) -> list[Option]:
    """Return options with the values 0, 1, 2 and so on, coded after their item."""
    return [
        Option(grade, Code(f"{code.value}-{grade}", code.scheme_designator, meaning))
        for grade, meaning in enumerate(meanings)
    ]
