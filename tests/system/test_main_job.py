"""Orthanc sends studies to the node, and gets results back in the same studies."""

import csv
from contextlib import ExitStack

import pytest

from tests.support import servers
from tests.support.programs import BIN, SHARED, background, needs_real_images, validation_errors, wait_for
from tests.support.studies import cited, of_kind, report_text, save, study
from training.data.pictures import read_picture
from training.synthetic.wrapping import as_study


def real_study(pipeline):
    folder, column, value = {"uc": ("colon", "mayo", "3"), "colposcopy": ("annocerv", "acetowhite", "1")}[
        pipeline
    ]
    with (SHARED / folder / "manifest.csv").open() as manifest:
        rows = [row for row in csv.DictReader(manifest) if row[column] == value]
    return as_study((read_picture(SHARED / folder / row["image"]) for row in rows[:5]), pipeline)


def generated_study(pipeline):
    """Without a caption, a colposcopy's first image might precede the acetic acid, and get no outline."""
    return study(pipeline, ImageComments="acetic acid") if pipeline == "colposcopy" else study(pipeline)


@pytest.fixture(scope="module", params=["embedded", "redis and postgresql"])
def hospital(request, tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("hospital"), {}
    with ExitStack() as stack:
        pacs = stack.enter_context(servers.orthanc(folder))
        if request.param != "embedded":
            env = {
                "SCOPENODE_DATABASE_URL": stack.enter_context(servers.postgresql()),
                "SCOPENODE_BROKER_URL": stack.enter_context(servers.redis(folder)),
                "SCOPENODE_SPOOL_DIR": str(folder / "spool"),
            }
            worker = [BIN / "celery", "-A", "workers", "worker"]
            stack.enter_context(background(*worker, log=folder / "worker.log", env=env, cwd=folder))
        flags = ["--destination", f"ORTHANC@127.0.0.1:{pacs.port}", "--allow-research"]
        yield pacs, stack.enter_context(servers.node(folder, *flags, env=env))


@pytest.mark.parametrize("pipeline", ["uc", "colposcopy"])
@pytest.mark.parametrize("source", [pytest.param(real_study, marks=needs_real_images), generated_study])
def test_results_return_to_the_same_study(hospital, source, pipeline, tmp_path):
    pacs, node = hospital
    images = source(pipeline)
    uid, filed = images[0].StudyInstanceUID, pacs.upload(images)

    pacs.forward(filed, node.port)
    node.wait_for_state(uid, "delivered")

    stored = pacs.instances(filed)
    [report], segs, overlays = (of_kind(stored, modality) for modality in ("SR", "SEG", "OT"))
    sources = {image.SOPInstanceUID for image in images}
    assert segs
    assert overlays
    assert cited(report) == sources
    assert "-reference" in report_text(report)
    for seg in segs:
        assert cited(seg) <= sources
        assert seg.pixel_array.any()
    for result, path in zip(results := [report, *segs, *overlays], save(results, tmp_path), strict=True):
        assert "research use" in result.SeriesDescription
        assert validation_errors(path) == []

    actions = node.actions(uid)
    assert actions.count("image.stored") == actions.count("inference") == len(images)
    assert actions.count("delivery.stored") == len(results)
    assert "delivered" in node.command("status", uid).stdout
    shown = node.command("audit", "show", uid).stdout
    for expected in "association.accepted", "study.routed", "bundle_sha256", "input_sha256", "output_sha256":
        assert expected in shown
    assert node.command("audit", "verify").returncode == 0


def test_forwarding_a_study_with_its_results_again_changes_nothing(hospital):
    pacs, node = hospital
    images = study()
    uid, filed = images[0].StudyInstanceUID, pacs.upload(images)
    pacs.forward(filed, node.port)
    node.wait_for_state(uid, "delivered")
    before = node.actions(uid)

    pacs.forward(filed, node.port)

    assert set(node.actions(uid)[len(before) :]) == {
        "association.accepted",
        "image.duplicate",
        "object.ignored",
    }
    assert node.study(uid).state == "delivered"


def test_a_late_image_gives_a_report_that_names_its_predecessor(hospital):
    pacs, node = hospital
    *early, late = study(positives=[False, False, True])
    filed = pacs.upload(early)
    pacs.forward(filed, node.port)
    node.wait_for_state(late.StudyInstanceUID, "delivered")
    [first] = of_kind(pacs.instances(filed), "SR")

    pacs.forward(pacs.upload([late]), node.port)

    [second] = wait_for(
        lambda: [sr for sr in of_kind(pacs.instances(filed), "SR") if "v2" in sr.SeriesDescription]
    )
    assert cited(second.PredecessorDocumentsSequence[0]) == {first.SOPInstanceUID}
    assert "fewer than 3 different views" in report_text(first)
    assert "fewer than 3 different views" not in report_text(second)
    assert "Looks inflamed" in report_text(second)
    assert node.actions(late.StudyInstanceUID).count("inference") == 3
