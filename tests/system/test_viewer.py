"""Our results, opened from Orthanc in OHIF, and judged by the pixels on the screen."""

import cv2
import numpy as np
import pytest

from dicom_node.results.overlay.page import AMBER
from models.findings import NotAssessed
from tests.support import servers
from tests.support.assessments import CLEAR, LESION, OUTLINED, assessment, results_of
from tests.support.programs import wait_for
from tests.support.studies import of_kind, study, uncompressed
from tests.support.viewer import ohif

DICOMWEB = "/usr/share/orthanc/plugins/libOrthancDicomWeb.so"
GREYS = [40, 70, 100, 130, 160]
"""Each still and frame has its own, which tells what is on the screen."""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def viewer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("viewer")
    with servers.orthanc(folder, Plugins=[DICOMWEB]) as orthanc, ohif(folder, orthanc) as viewer:
        yield viewer


@pytest.fixture(scope="module")
def results(viewer, tmp_path_factory):
    """Of three stills in two sizes, the second with a finding, and of five frames, the fourth with one."""
    *stills, frames = study("colposcopy", [True] * 4)
    for image, grey, size in zip(stills, GREYS, [(480, 640), (333, 501), (333, 501)], strict=False):
        uncompressed(image, np.full((*size, 3), grey, np.uint8))
    uncompressed(frames, [np.full((333, 501, 3), grey, np.uint8) for grey in GREYS])
    frames.SeriesInstanceUID, frames.SeriesNumber = f"{frames.SeriesInstanceUID}.2", 2
    outcomes = [NotAssessed(reason="it is blank"), OUTLINED, CLEAR, {4: OUTLINED.with_changes(sites=())}]
    results = results_of(assessment([*stills, frames], outcomes, tmp_path_factory.mktemp("in")))
    viewer.orthanc.upload([*stills, frames, *results])
    return results


def picture_of(viewer, grey):
    """Waits for that still, and gives the part of the screen that it covers."""

    def shown():
        screen = viewer.screenshot()
        plain = (np.abs(screen - grey).max(axis=2) <= 2).astype(np.uint8)
        left, top, width, height = cv2.boundingRect(cv2.morphologyEx(plain, cv2.MORPH_OPEN, np.ones((5, 5))))
        return plain.mean() > 0.4 and [screen[top : top + height, left : left + width]]

    return wait_for(shown)[0]


def green(picture):
    return picture[..., 1] - picture[..., 0] > 50


def extent(marked):
    """Left, top, right and bottom, as shares of the picture."""
    left, top, width, height = cv2.boundingRect(marked.astype(np.uint8))
    return np.divide([left, top, left + width, top + height], marked.shape[::-1] * 2)


@pytest.mark.parametrize(("seg", "grey"), [(0, 1), (1, 3)], ids=["still 2 of 3", "frame 4 of 5"])
def test_a_mask_lies_on_its_own_image_in_the_right_place(viewer, results, seg, grey):
    viewer.open(of_kind(results, "SEG")[seg])
    viewer.page.click("[data-cy=yes-hydrate-btn]")

    wait_for(lambda: extent(green(picture_of(viewer, GREYS[grey]))) == pytest.approx(LESION, abs=0.015))

    viewer.page.keyboard.press("ArrowDown")
    wait_for(lambda: not green(picture_of(viewer, GREYS[grey + 1])).any(), timeout=10)


def test_the_report_shows_its_findings_and_biopsy_circle(viewer, results):
    viewer.open(of_kind(results, "SR")[0])

    canvas = viewer.canvas
    for line in "Outlined share of the cervix: 9.00 %", "Suspected HSIL site: 1.00 {rank}":
        box = viewer.page.get_by_text(line).bounding_box()
        for start, length in ("x", "width"), ("y", "height"):
            assert canvas[start] <= box[start] <= canvas[start] + canvas[length] - box[length]
    picture = picture_of(viewer, GREYS[1])
    [site], (rows, columns, _) = OUTLINED.sites, picture.shape
    drawn = cv2.dilate((picture[..., 1] - picture[..., 2] > 60).astype(np.uint8), np.ones((7, 7)))
    rim = site.x * columns + 1j * site.y * rows + site.radius * rows * np.exp(1j * np.linspace(0, 2 * np.pi))
    assert drawn[rim.imag.astype(int), rim.real.astype(int)].mean() > 0.9
    assert not drawn[round(site.y * rows), round(site.x * columns)]
    assert (
        viewer.page.locator("[data-cy=yes-hydrate-btn]").count() == 0
    )  # Saying yes would hide the findings.


def test_the_overlay_shows_in_colour(viewer, results):
    viewer.open(of_kind(results, "OT")[0])
    wait_for(lambda: (np.abs(viewer.screenshot() - AMBER).max(axis=2) < 12).sum() > 500)
