"""Every study leaves the spool in the end, by expiry or on a person's word."""

from datetime import datetime, timedelta

import pytest
from sqlalchemy import update

from dicom_node.ledger import node_status
from dicom_node.ledger.review import reviews
from dicom_node.ledger.studies import jobs, lifecycle, retention, selection
from dicom_node.ledger.studies.outbox import Refusal
from dicom_node.ledger.tables import Delivery, Job, NodeStatus, State, Study, now
from dicom_node.server import scheduler
from tests.support.stepped import OTHER_PATIENT, changed, small_study

UNKNOWN = {"BodyPartExamined": "", "StudyDescription": ""}


def bring_to(state, node, pacs, command):
    images = small_study()
    if state == "kept":
        pacs.options["allow_research"] = False
        node.start(pacs)
    elif state == "incomplete":
        pacs.on_store = lambda _: Refusal("no", final=True)
    elif state == "failed":
        node.receive(images)
        with node.ledger.write() as session:
            session.execute(update(Job).values(attempts=jobs.MAX_ATTEMPTS))
    node.run([*images, *changed(images, **OTHER_PATIENT)] if state == "held" else images)
    if state == "retracted":
        command("retract", 1, "--reason", "Wrong")
        node.run()
    assert node.state() == state


@pytest.mark.parametrize(
    "state", [state for state, rules in lifecycle.STATES.items() if "days" in (rules.expires or "")]
)
def test_each_resting_state_expires_after_its_setting(node, pacs, command, state):
    bring_to(state, node, pacs, command)
    is_settled = state in ("delivered", "retracted")

    node.pass_days(29.9 if is_settled else 89.9)
    assert node.files()
    node.pass_days(0.2)

    assert (node.files(), node.state()) == ([], state if is_settled else "expired")
    assert node.actions().count("study.purged") == 1


def test_work_in_progress_and_studies_kept_for_training_never_expire(node, pacs):
    node.run(small_study())
    node.act(reviews.keep_for_training, keep=True)
    pacs.is_up = False
    node.run(small_study())
    node.receive(small_study())
    files = node.files()
    node.pass_days(1000)
    assert node.files() == files


def test_an_expired_study_that_is_sent_again_gets_its_report(node, pacs, command):
    pacs.options["allow_research"] = False
    node.start(pacs)
    node.run(images := small_study())
    node.pass_days(91)
    assert "it was kept: no destination has opted in" in command("status")
    pacs.options["allow_research"] = True
    node.start(pacs)
    node.run(images)
    assert (node.state(), pacs.descriptions[-1], len(pacs.received)) == ("delivered", "AI report v1", 4)


def test_discard_asks_first_and_then_stops_all_work(node, pacs, command):
    pacs.is_up = False
    node.run(small_study())
    node.receive(images := small_study())
    assert "study 1?" in command("discard", 1, fails=True)
    assert node.files()

    command("discard", 1, images[0].AccessionNumber, "--yes")
    pacs.is_up = True
    node.run()

    assert (node.files(), pacs.received, node.state(1), node.state(2)) == ([], [], "discarded", "discarded")
    assert "discarded already" in command("discard", 1, "--yes")
    node.run(images)
    assert node.state(2) == "delivered"


def test_a_discarded_study_still_tells_the_pacs_of_its_retraction(node, pacs, command):
    node.run(small_study())
    command("retract", 1, "--reason", "Wrong")
    command("discard", 1, "--yes")
    node.run()
    node.pass_days(0)
    assert ("WITHDRAWAL" in pacs.descriptions[-1], node.files()) == (True, [])


def test_actions_take_studies_by_state_and_date(node, command):
    for _ in range(4):
        node.run(small_study(1, **UNKNOWN))
    node.run(small_study(1))
    node.act(reviews.keep_for_training, 2, keep=True)
    with node.ledger.write() as session:
        session.execute(
            update(Study).where(Study.id < 3).values(received_at=datetime.fromisoformat("2020-03-05 12:00"))
        )

    assert "Name the studies" in command("discard", "--yes", fails=True)
    assert "Route 4 studies?" in command("route", "--state", "held", "--as", "uc", fails=True)
    assert (
        command("discard", "--state", "held", "--date", "2020-03-01..2020-03-31", "--yes")
        == "Study 1 is discarded.\n"
    )
    said = command(
        "route", "--date", f"{datetime.now().astimezone():%Y-%m-%d}", "--as", "uc", "--yes", fails=True
    )

    assert "1 of 3 studies were left as they are:\n  Study 5 is delivered" in said
    assert [state for (state,) in node.rows(Study.state)] == [
        "discarded",
        "held",
        "receiving",
        "receiving",
        "delivered",
    ]


def test_a_study_that_has_changed_since_it_was_chosen_is_left_alone(node, command):
    node.run(small_study(1, **UNKNOWN))
    held = selection.Selection(states=[State.HELD])
    command("route", 1, "--as", "uc")
    assert list(selection.apply(node.ledger, held, [1], lambda *_: pytest.fail("acted")).refused) == [1]


def test_a_rule_ignores_a_kind_of_study(node, pacs, scopenode, tmp_path):
    node.start(pacs, rules=[{"when": {"BodyPartExamined": "STOMACH"}, "pipeline": "ignore"}])
    node.run(small_study(BodyPartExamined="STOMACH"))
    assert (node.study(), node.files()) == (None, [])
    assert "site rule 1 ignores it" in scopenode("audit", "show", "--data-dir", node.data_dir).stdout


@pytest.mark.parametrize("jump", [timedelta(days=40), timedelta(hours=-1), timedelta(days=-20000)], ids=str)
def test_only_time_that_the_node_has_seen_pass_counts_towards_expiry(node, jump):
    node.run(small_study())
    with node.ledger.write() as session:
        for since_last_tick in timedelta(seconds=2), jump, timedelta(seconds=2), -jump:
            session.execute(update(NodeStatus).values(ticked_at=now() - since_last_tick))
            node_status.tick(session)
        assert node_status.running_seconds(session) == pytest.approx(4, abs=1)
    retention.purge(node.ledger, node.spool, node.settings)
    assert node.files()


def test_nothing_waits_for_a_time_that_was_set_before_the_clock_went_back(node, pacs):
    pacs.is_up = False
    node.run(small_study())
    node.receive(small_study())
    columns = Study.closes_at, Job.due_at, Delivery.due_at
    with node.ledger.write() as session:
        for column in columns:
            session.execute(update(column.class_).values({column: now() + timedelta(hours=1)}))

    scheduler.correct_due_times(node.ledger, node.settings)

    times = [node.study(2).closes_at, *(due_at for column in columns[1:] for (due_at,) in node.rows(column))]
    assert max(times) <= now() + timedelta(seconds=node.settings.quiet_period)
