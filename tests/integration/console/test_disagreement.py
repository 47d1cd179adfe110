"""A disputed label changes no report, trains no model and counts in no figure."""

import pytest
from sqlalchemy import update

from dicom_node.ledger.review import reviews
from dicom_node.ledger.studies import findings
from dicom_node.ledger.tables import Conclusion, ReportedFrame, Study
from models.findings import BY_REVIEW, SALINE_OR_ACETIC
from tests.support.stepped import SteppedNode, small_study


@pytest.fixture
def people(console):
    for name in "first", "second":
        console.add_person("reviewer", name)
    return console.log_in("first"), console.log_in("second")


def label(client, number, position, **labels):
    frame = client.get(f"/api/studies/{number}").json()["frames"][position - 1]
    body = {"frames": [{"image_id": frame["image_id"]}], "labels": labels}
    return client.post(f"/api/studies/{number}/reviews", json=body).raise_for_status().json()[0]


def agreement(console, number):
    with console.ledger.read() as session:
        conclusion = session.get(Conclusion, number)
        return conclusion.agreed, conclusion.compared


def report_stain(console, number, **traits):
    """Rewrite what the report says of the second image's stain, as a worker would."""
    with console.ledger.write() as session:
        outcome = findings.frames(session, session.get(Study, number))[1].outcome
        reported = outcome.with_changes(traits=outcome.traits | traits).model_dump_json()
        session.execute(update(ReportedFrame).filter_by(study_id=number, position=2).values(outcome=reported))
        session.get(Study, number).state = "kept"


def test_an_image_counts_once_and_only_while_its_reviewers_agree(console, people):
    number, (first, second) = console.studies["colonoscopy"], people
    label(first, number, 3, mayo=1)
    frame = label(second, number, 3, mayo=2)
    assert (frame["review"]["summary"], frame["disputed"]) == (["active UC"], ["mayo"])
    assert agreement(console, number) == (1, 1)
    assert label(second, number, 3, uc=False)["review"]["summary"] == []
    assert agreement(console, number) == (0, 0)
    assert label(second, number, 3, unclear=True)["review"]["summary"] == ["active UC", "Mayo 1"]
    assert agreement(console, number) == (1, 1)


def test_a_disputed_stain_leaves_the_report_and_an_open_one_is_no_agreement(console, people):
    number, (first, second) = console.studies["colposcopy"], people
    report_stain(console, number, stain=SALINE_OR_ACETIC)
    label(first, number, 2, stain="acetic")
    report_stain(console, number, stain="acetic", stain_basis=BY_REVIEW)
    label(second, number, 2, stain="acetic")
    assert agreement(console, number) == (0, 0)
    assert first.get(f"/api/studies/{number}").json()["state"] == "kept"
    label(second, number, 2, stain="saline")
    with console.ledger.read() as session:
        study = session.get(Study, number)
        assert (study.state, findings.reviewed_stains(session, study)) == ("receiving", {})


def test_agreement_does_not_follow_a_study_to_another_pipeline(tmp_path):
    node = SteppedNode(tmp_path)
    images = small_study(2)
    node.run(images[:1])
    with node.ledger.write() as session:
        study = session.get(Study, 1)
        reviews.enter(session, study, findings.frames(session, study), {"uc": True}, "test")
    assert agreement(node, 1) == (1, 1)
    with node.ledger.write() as session:
        session.get(Conclusion, 1).pipeline = "colposcopy"  # The counts were made for another pipeline.
    node.run(images[1:])
    assert agreement(node, 1) == (0, 0)
