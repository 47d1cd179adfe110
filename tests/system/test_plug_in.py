"""The example package adds a pipeline, with no change to ScopeNode."""

import csv
import os
import sys

import cv2
import httpx
import numpy as np
import pytest

from tests.support import servers
from tests.support.consoles import Console
from tests.support.programs import BIN, ROOT, run
from tests.support.studies import of_kind, report_text, send
from training.synthetic.wrapping import as_study

EXAMPLE = ROOT / "examples" / "glare"


def environment_with(folder):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a process that sees the example, installed by pip in a folder of its own."""
    folder = tmp_path_factory.mktemp("site-packages")
    run(BIN / "pip", "install", "--no-deps", "--target", folder, EXAMPLE, check=True)
    return environment_with(folder)


def gastroscopy(radii):
    """Pictures of mucosa with one round reflection each."""

    rng = np.random.default_rng(0)
    pictures = [rng.normal((190, 110, 95), 10, (240, 320, 3)).astype(np.uint8) for _ in radii]
    for pixels, radius in zip(pictures, radii, strict=True):
        cv2.circle(pixels, (160, 120), radius, (255, 255, 255), cv2.FILLED)
    images = as_study(pictures, "uc", generated=True)
    for image in images:
        image.update({"StudyDescription": "Gastroscopy", "BodyPartExamined": "STOMACH"})
    return images


def test_a_plug_ins_study_is_routed_served_reported_reviewed_and_exported(installed, tmp_path):
    images = gastroscopy([60, 5, 30])
    doubtful = gastroscopy([60])
    doubtful[0].BodyPartExamined = "COLON"
    uid = images[0].StudyInstanceUID
    with servers.orthanc(tmp_path / "pacs") as pacs:
        pacs_study = pacs.upload(images)
        flags = "--destination", f"ORTHANC@127.0.0.1:{pacs.port}", "--allow-research"
        with servers.node(tmp_path, *flags, env=installed) as node:
            pacs.forward(pacs_study, node.port)
            send(node.port, doubtful, calling="ORTHANC")
            study = node.wait_for_state(uid, "delivered")
            held = node.wait_for_state(doubtful[0].StudyInstanceUID, "held")
            assert study.route == "glare"
            assert "not all signs agree" in held.route_reason

            results = pacs.instances(pacs_study)
            [report], [segmentation] = of_kind(results, "SR"), of_kind(results, "SEG")
            assert "Overexposed images: 1 of 3." in report_text(report)
            assert "GLARE-SHARE" in str(report)
            assert segmentation.SegmentSequence[0].SegmentLabel == "Glare"

            token = node.command("users", "token", "notebook", "--role", "reviewer").stdout.split()[-1]
            headers = {"Authorization": f"Bearer {token}"}
            url = f"http://127.0.0.1:{node.http_port}"
            with httpx.Client(base_url=url, headers=headers, trust_env=False) as client:
                assert "Overexposed" in client.get(f"/studies/{study.id}/review").text
                frame = client.get("/api/review?pipeline=glare").json()[0]["frame"]
                assert (frame["position"], frame["suggested_labels"]) == (3, {"overexposed": False})

                def label(**labels):
                    body = {"frames": [{"image_id": frame["image_id"]}], "labels": labels}
                    return client.post(f"/api/studies/{study.id}/reviews", json=body)

                assert label(mayo=2).status_code == 400
                assert label(overexposed=True).json()[0]["review"]["summary"] == ["overexposed"]
                [month] = client.get("/api/devices").json()
                assert (month["compared"], month["agreed"]) == (1, 0)

            export = node.command("dataset", "export", "glare", "--out", tmp_path / "data", "--set-aside", 0)
            assert export.returncode == 0, export.stderr

    with (tmp_path / "data" / "manifest.csv").open() as file:
        assert [row["overexposed"] for row in csv.DictReader(file)] == ["", "", "1"]

    # This process lacks the plug-in, as a node does once it has been uninstalled.
    with Console(node.data_dir) as console:
        client = console.program("administrator")
        for page in "/", f"/studies/{study.id}", "/devices", "/models", "/health":
            assert client.get(page).status_code == 200
        assert "Overexposed images: 1 of 3." in client.get(f"/studies/{study.id}").text


@pytest.mark.parametrize(
    ("name", "source", "cause"),
    [
        ("broken", "import missing_library", "No module named 'missing_library'"),
        ("uc", "from models.uc.spec import SPEC", "its name is taken"),
        (
            "greedy",
            "import dataclasses, models.uc.spec as uc\nSPEC = dataclasses.replace(uc.SPEC, routing_words='')",
            "match every study",
        ),
    ],
)
def test_a_faulty_plug_in_is_named(name, source, cause, tmp_path):
    (tmp_path / "faulty.py").write_text(source)
    (tmp_path / "faulty-1.dist-info").mkdir()
    (tmp_path / "faulty-1.dist-info/METADATA").write_text("Name: faulty\nVersion: 1\n")
    (tmp_path / "faulty-1.dist-info/entry_points.txt").write_text(
        f"[scopenode.pipelines]\n{name} = faulty:SPEC"
    )
    status = run(sys.executable, "-m", "dicom_node", "status", env=environment_with(tmp_path))
    assert status.stderr.startswith(f"Error: The pipeline {name} (faulty:SPEC) cannot be used")
    assert cause in status.stderr
