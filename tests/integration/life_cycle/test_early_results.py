"""What a worker builds before a study's quiet period ends."""

from datetime import timedelta

import imagecodecs
import pytest
from sqlalchemy import update

from dicom_node.ledger.tables import Job, Study, now
from dicom_node.results.seg import encoded_mask
from tests.support.stepped import small_study


def test_masks_are_built_when_their_images_are_assessed(node, pacs, monkeypatch):
    encoded_mask.cache_clear()
    node.analyst.model.region_kind = "acetowhite"
    node.receive(small_study(3))
    node.worker.work("uc")

    monkeypatch.setattr(imagecodecs, "packbits_encode", None)
    node.run()

    assert len(pacs.kind("SEG")) == 3


@pytest.mark.parametrize(("images", "quiet_period", "lead"), [(1, 600, 0.8), (12, 600, 1.9), (12, 2, 1.6)])
def test_a_larger_study_has_its_report_prepared_sooner(node, pacs, images, quiet_period, lead):
    node.start(pacs, quiet_period=quiet_period)
    node.receive(small_study(images))
    closes_at = now() + timedelta(hours=1)
    with node.ledger.write() as session:
        session.execute(update(Study).values(closes_at=closes_at))

    node.worker.work("uc")

    [(due_at,)] = node.rows(Job.due_at)
    assert (closes_at - due_at).total_seconds() == pytest.approx(lead)


def test_two_open_studies_each_keep_their_prepared_report(node, pacs, monkeypatch):
    node.start(pacs, quiet_period=0.1)
    for _ in range(2):
        node.receive(small_study(1))
        node.worker.work("uc")

    monkeypatch.setattr(node.analyst, "conclude", None)
    node.run()

    assert len(pacs.kind("SR")) == 2
