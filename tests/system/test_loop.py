"""From a hospital's own PACS to its own validated model, as the manual describes it, on generated studies."""

import csv
import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support import servers
from tests.support.consoles import chromium, page_at, wait_for_picture
from tests.support.programs import free_port, memory_kib, wait_for
from tests.support.studies import of_kind, report_text
from training.synthetic.generated import generate
from training.synthetic.wrapping import as_study

PATIENTS = 48
SET_ASIDE = 28
STILLS = 6

# The default recipe, on smaller and fewer copies of each picture. A fold has only ten patients, and a screen
# of the usual tolerance would decline so many others that no examination could be cleared.
RECIPE = """
extends = "small-data"
folds = 2
across_devices = false
generated_images = 0
screen = { input_size = [64, 64], copies = 1, tolerance = 3 }
networks.classifier = { input_size = [96, 96], copies = 2 }
"""
# Validation needs ten patients of each class, so a few more are set aside, whom the screen may decline.
THRESHOLDS = """
patients = 20
[at_least]
"UC probability" = { AUC = 0.6 }
Screening = { "images assessed" = 0.3 }
"""


def patients():
    """Each one's study, and whether it shows colitis. To save time, its stills are views of one picture."""
    for number, picture in enumerate(generate("uc", [True, False] * (PATIENTS // 2), seed=3000)):
        whole = Image.fromarray(picture.pixels).reduce(2)
        stills = (np.asarray(whole.rotate(360 * index / STILLS)) for index in range(STILLS))
        images = as_study(stills, "uc", generated=True)
        for image in images:
            image.update({"PatientID": f"LOOP-{number}", "StudyDate": "20240315"})
        yield images, picture.labels["uc"]


@pytest.fixture
def hospital(tmp_path):
    (tmp_path / "pacs").mkdir()
    known = {"DicomModalities": {"node": {"AET": "SCOPENODE", "Host": "127.0.0.1", "Port": free_port()}}}
    with servers.orthanc(tmp_path / "pacs", **known) as pacs:
        destination = "--destination", f"ORTHANC@127.0.0.1:{pacs.port}"
        with servers.node(tmp_path, *destination) as node, chromium() as browser:
            yield pacs, node, destination, browser


@pytest.mark.slow
def test_a_hospital_goes_from_its_pacs_to_its_own_validated_model(hospital, scopenode, tmp_path):
    pacs, node, destination, browser = hospital
    data, bundle = tmp_path / "data", tmp_path / "bundle"

    def run(*command):
        done = scopenode(*command, *([] if command[0] == "train" else ["--data-dir", node.data_dir]))
        assert done.exit_code == 0, done.output
        return done.output

    archive = list(patients())
    stored = [pacs.upload(images) for images, _ in archive]
    run("pull", "--date", "2024-03-15", "--for-training", *destination)

    with page_at(browser, run("users", "add", "lead", "--role", "administrator").split()[-1]) as page:
        for images, has_colitis in archive:
            study = node.wait_for_state(images[0].StudyInstanceUID, "kept")
            page.goto(f"/studies/{study.id}/review")
            wait_for_picture(page)
            page.keyboard.press("u" if has_colitis else "n")
            expect(page.locator(".labelled").first).to_have_text(
                "active UC" if has_colitis else "no active UC", timeout=30_000
            )
        assert len(pacs.instances(stored[0])) == STILLS, "results for research use stay on the node"

        run("dataset", "export", "uc", "--out", data, "--set-aside", SET_ASIDE / PATIENTS)
        tables = "".join((data / name).read_text() for name in ["manifest.csv", "validation.csv"])
        rows = list(csv.DictReader((data / "manifest.csv").read_text().splitlines()))
        assert (len(rows), sum(bool(row["uc"]) for row in rows)) == (20 * STILLS, 20)
        assert "LOOP" not in tables.upper()

        (tmp_path / "recipe.toml").write_text(RECIPE)
        (tmp_path / "thresholds.toml").write_text(THRESHOLDS)
        run("train", "uc", "--data", data, "--out", bundle, "--recipe", tmp_path / "recipe.toml")
        run("models", "install", bundle)
        judged = (
            "--data",
            data,
            "--thresholds",
            tmp_path / "thresholds.toml",
            "--approver",
            "Head of endoscopy",
        )
        verdict = run("models", "validate", "uc-site", *judged)
        assert float(re.search(r"AUC at least [\d.]+: ([\d.]+)", verdict)[1]) >= 0.8

        page.goto("/models")
        candidate = page.locator(".model", has_text="uc-site")
        expect(candidate).to_contain_text("approved by Head of endoscopy")
        page.once("dialog", lambda question: question.accept())
        candidate.get_by_role("button", name="Activate").click()
        expect(candidate.get_by_text("Active", exact=True)).to_be_visible(timeout=30_000)

        images = as_study(
            (each.pixels for each in generate("uc", [True] * 4, seed=3001)), "uc", generated=True
        )
        live = pacs.upload(images)
        pacs.forward(live, node.port)
        [report] = wait_for(lambda: of_kind(pacs.instances(live), "SR"))
        assert "uc-site" in report_text(report)
        assert "research use" not in f"{report.SeriesDescription} {report_text(report)}".lower()
        assert re.search(r"Images that look inflamed: [1-9]\d* of", report_text(report))

        page.goto(f"/studies/{node.study(images[0].StudyInstanceUID).id}")
        expect(page.locator(".report")).to_contain_text("Validated model")
        page.goto("/models")
        page.once("dialog", lambda question: question.accept())
        page.get_by_role("button", name="Roll back").click()
        expect(page.locator(".model.active").first).to_contain_text("uc-reference", timeout=30_000)
    assert memory_kib(node.process.pid) < 200 * 1024, "the receiver stays small while its console is used"
    assert "intact" in run("audit", "verify")
