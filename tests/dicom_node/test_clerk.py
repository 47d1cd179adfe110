from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from sqlalchemy import event, func, select
from sqlalchemy.exc import OperationalError

from dicom_node.ledger import audit
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.intake import Origin
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.tables import Image, Study
from dicom_node.network.arrival import OUT_OF_RESOURCES, Arrival, Reception
from dicom_node.settings import Settings
from tests.support.programs import wait_for
from tests.support.studies import encoded, study


@pytest.fixture(params=["sqlite", "postgresql"])
def reception(request, tmp_path):
    url = request.getfixturevalue("postgresql_url") if request.param == "postgresql" else None
    settings = Settings(data_dir=tmp_path, database_url=url)
    yield Reception(settings, ledger := Ledger(settings, create=True), Spool(settings.spool))
    ledger.engine.dispose()


def together(reception, function, inputs):
    """The clerk is kept busy until all wait for it, in this order."""
    clerk, futures = reception.clerk, []
    with ThreadPoolExecutor(len(inputs)) as threads:
        clerk.desk.submit(wait_for, lambda: len(clerk.waiting) == len(inputs))
        for each in inputs:
            futures.append(threads.submit(function, each))
            wait_for(lambda: len(futures) in (len(clerk.waiting), len(inputs)))
    return futures


def arrive(reception, content):
    arrival = Arrival(reception)
    arrival.write(content)
    return arrival.finish(Origin("test")).status


def test_images_that_come_together_share_one_commit_and_see_each_other(reception):
    first, second, stranger = study(positives=[True] * 3)
    stranger.PatientID, commits = "SOMEONE-ELSE", []
    event.listen(reception.ledger.engine, "commit", commits.append)

    contents = list(map(encoded, [first, second, second, stranger]))
    answers = together(reception, lambda content: arrive(reception, content), contents)

    assert ([each.result() for each in answers], len(commits)) == ([0] * 4, 1)
    with reception.ledger.read() as session:
        assert session.scalar(select(func.count(Image.id))) == 3
        assert "two patients" in session.scalars(select(Study)).one().reason
        assert audit.verify(session, {}) == 6


def test_work_that_fails_takes_no_other_with_it(reception):
    def write(divisor):
        return reception.clerk.write(lambda session: audit.record(session, "test") // divisor)

    before, faulty, after = together(reception, write, [1, 0, 1])

    assert (before.result(), type(faulty.exception()), after.result()) == (1, ZeroDivisionError, 2)
    with reception.ledger.read() as session:
        assert audit.verify(session, {}) == 2


def test_a_file_outlasts_a_commit_that_only_seems_to_fail(reception, monkeypatch):
    write = reception.ledger.write

    @contextmanager
    def losing_the_answer():
        with write() as session:
            yield session
        raise OperationalError(None, None, ConnectionError("the connection is lost"))

    monkeypatch.setattr(reception.ledger, "write", losing_the_answer)
    assert arrive(reception, encoded(study()[0])) == OUT_OF_RESOURCES
    with reception.ledger.read() as session:
        assert (reception.spool.root / session.scalars(select(Image.path)).one()).exists()
