"""The docs show the table of states as it is, and nothing goes around it."""

import ast
import re

import pytest

from dicom_node.ledger.studies import lifecycle
from dicom_node.ledger.studies.lifecycle import ANY_STATE, STATES
from dicom_node.ledger.tables import State, Study
from tests.support.programs import ROOT

PAGE = (ROOT / "docs/studies.md").read_text()


def test_the_diagram_has_every_transition_and_no_other():
    drawn = set(re.findall(r"(?m)^ +(\w+) --> (\w+)", PAGE.split("```mermaid")[1].split("```")[0]))
    listed = {
        (source, target)
        for target, rules in STATES.items()
        for source in (["any"] if rules.entered_from == ANY_STATE else rules.entered_from)
    }
    assert drawn == listed


def test_the_table_of_states_says_what_the_rules_do():
    rows = re.findall(r"(?m)^\| `(\w+)` \| [^|]+ \| (yes|no) \| (yes|no) \| ([^|]+) \|$", PAGE)
    shown = {
        state: (leave == "yes", person == "yes", expires.strip("`")) for state, leave, person, expires in rows
    }
    assert shown == {
        state: (STATES[state].results_may_leave, STATES[state].needs_person, STATES[state].expires or "never")
        for state in State
    }


def test_a_transition_that_the_table_lacks_is_refused():
    with pytest.raises(lifecycle.TransitionError):
        lifecycle.enter(None, Study(state=State.HELD), State.DELIVERED)


def writes_a_studys_state(node):
    if isinstance(node, ast.Assign):
        is_state = any(ast.unparse(target).endswith(".state") for target in node.targets)
        return is_state and bool(re.search(r"study\.state =|State\.", ast.unparse(node)))
    sets_state = isinstance(node, ast.Call) and any(each.arg == "state" for each in node.keywords)
    return sets_state and bool(re.fullmatch(r"Study|.*\(Study\).*\.values", ast.unparse(node.func)))


def test_nothing_else_writes_a_studys_state():
    writes = [
        (path.name, ast.unparse(node))
        for package in ("dicom_node", "workers", "training")
        for path in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if writes_a_studys_state(node)
    ]
    assert writes == [("lifecycle.py", "study.state = state")]
