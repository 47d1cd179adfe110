from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from sqlalchemy import event, func, select
from sqlalchemy.exc import OperationalError

from dicom_node.ledger import audit
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.studies.intake import Origin
from dicom_node.ledger.tables import Image, Study
from dicom_node.network.ingest import IncomingObject, Ingest
from dicom_node.network.receipts import OUT_OF_RESOURCES
from dicom_node.settings import Settings
from tests.support.programs import wait_for
from tests.support.studies import encoded, study


@pytest.fixture(params=["sqlite", "postgresql"])
def ingest(request, tmp_path):
    url = request.getfixturevalue("postgresql_url") if request.param == "postgresql" else None
    settings = Settings(data_dir=tmp_path, database_url=url)
    yield Ingest(settings, ledger := Ledger(settings, create=True), ledger.open_spool())
    ledger.engine.dispose()


def together(ingest, function, inputs):
    """A commit seems to be under way until all wait for it, in this order."""
    group_commit = ingest.group_commit
    futures = []
    group_commit.is_committing = True
    with ThreadPoolExecutor(len(inputs)) as threads:
        for each in inputs:
            futures.append(threads.submit(function, each))
            wait_for(lambda: len(group_commit.waiting) == len(futures))
        with group_commit.changed:
            group_commit.is_committing = False
            group_commit.changed.notify_all()
    return futures


def arrive(ingest, content):
    arrival = IncomingObject(ingest)
    arrival.write(content)
    return arrival.finish(Origin("TEST", "test")).status


def test_images_that_come_together_share_one_commit_and_see_each_other(ingest):
    first, second, stranger = study(positives=[True] * 3)
    stranger.PatientID, commits = "SOMEONE-ELSE", []
    event.listen(ingest.ledger.engine, "commit", commits.append)

    contents = list(map(encoded, [first, second, stranger]))
    answers = together(ingest, lambda content: arrive(ingest, content), contents)

    assert ([each.result() for each in answers], len(commits)) == ([0] * 3, 1)
    with ingest.ledger.read() as session:
        assert session.scalar(select(func.count(Image.id))) == 3
        assert "two patients" in session.scalars(select(Study)).one().reason
        assert audit.verify(session, {}) == 5


def test_an_image_that_comes_twice_at_once_is_stored_once(ingest):
    content = encoded(study()[0])
    answers = together(ingest, lambda each: arrive(ingest, each), [content, content])
    assert [each.result() for each in answers] == [0, 0]
    assert len(list((ingest.spool.root / "images").iterdir())) == 1


def test_work_that_fails_takes_no_other_with_it(ingest):
    def write(divisor):
        return ingest.group_commit.write(lambda session: audit.record(session, "test") // divisor)

    before, faulty, after = together(ingest, write, [1, 0, 1])

    assert (before.result(), type(faulty.exception()), after.result()) == (1, ZeroDivisionError, 2)
    with ingest.ledger.read() as session:
        assert audit.verify(session, {}) == 2


def test_a_file_outlasts_a_commit_that_only_seems_to_fail(ingest, monkeypatch):
    write = ingest.ledger.write

    @contextmanager
    def losing_the_answer():
        with write() as session:
            yield session
        raise OperationalError(None, None, ConnectionError("the connection is lost"))

    monkeypatch.setattr(ingest.ledger, "write", losing_the_answer)
    assert arrive(ingest, encoded(study()[0])) == OUT_OF_RESOURCES
    with ingest.ledger.read() as session:
        assert (ingest.spool.root / session.scalars(select(Image.path)).one()).exists()
