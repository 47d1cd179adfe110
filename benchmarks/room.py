"""This module times a still from its C-STORE to its overlay in the room view, in Chromium."""

import statistics
import time

from pynetdicom.status import Status

from benchmarks import inputs
from dicom_node.console.address import login_link
from dicom_node.ledger import accounts
from tests.support.consoles import chromium, page_at
from tests.support.studies import associate
from training.synthetic.wrapping import as_study

STILLS = 10
PAUSE_SECONDS = 1
"""The examiner takes the next still this long after seeing the last."""
TITLES = {"colposcopy": "Colposcopy still, 3000 x 2000", "uc": "UC still, 1080p"}
# The time is taken in the page, at the frame after the one in which the image was painted.
TIME_OF_LOADING = """async ([position, part]) => {
    const nextFrame = () => new Promise(requestAnimationFrame);
    const isLoaded = () => {
        const newest = document.querySelector("figure");
        return newest?.querySelector(".position").textContent === `${position}`
            && newest.querySelector(`.${part}`).naturalWidth > 0;
    };
    const deadline = Date.now() + 30000;
    while (!isLoaded()) {
        if (Date.now() > deadline) throw new Error(`Still ${position} got no ${part}.`);
        await nextFrame();
    }
    await document.querySelector(`figure .${part}`).decode();
    await nextFrame();
    return Date.now() / 1000;
}"""


def room(rig):
    """Yield a row for each pipeline. The node, the sender and the browser share the machine."""
    for kind, title in TITLES.items():
        pictures, overlays = zip(*_seconds(rig, kind), strict=True)
        measured = (
            f"median {statistics.median(overlays):.2f} s, worst {max(overlays):.2f} s of {len(overlays)} "
            f"(the picture alone: {statistics.median(pictures):.2f} s)"
        )
        yield f"{title}, from C-STORE to its overlay in the room view", "1 s", measured


def _seconds(rig, kind):
    """Yield the time to each still's picture and to its overlay. Every still shows disease."""
    count = 2 if rig.small else STILLS
    with rig.scopenode(kind) as node, chromium() as browser:
        with node.ledger.write() as session:
            code = accounts.invite(session, accounts.add(session, "room", "viewer", "test"), "test")
        link = login_link(f"http://127.0.0.1:{node.http_port}", code)
        with page_at(browser, link, 1920, 1080) as page:
            page.goto("/rooms")
            page.get_by_role("link", name="Unnamed device").click()
            first, *timed = as_study((inputs.still(kind, 2 * (n % 3)) for n in range(count + 1)), kind)
            association = associate(node.port, [first])
            try:
                # A colposcopy's first still may precede the acetic acid, and gets no overlay.
                association.send_c_store(first)
                page.locator("#stills:not(:has(figure + figure)) [data-status]").wait_for()
                for position, image in enumerate(timed, 2):
                    time.sleep(PAUSE_SECONDS)
                    start = time.time()
                    assert association.send_c_store(image).Status == Status.SUCCESS
                    parts = "picture", "overlay"
                    yield [page.evaluate(TIME_OF_LOADING, [position, part]) - start for part in parts]
            finally:
                association.release()
