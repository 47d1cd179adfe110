"""All five networks, from generated cases with known lesions to results in a PACS."""

import json
import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from PIL import Image

from dicom_node.results.codes import MEASURED_PPV
from models.card import Bundle
from models.colposcopy.outputs import HSIL_SITES, LSIL, SIL_AREAS
from models.colposcopy.stain_classifier import CLASSES, colour_percentiles
from models.findings import Clinical, Picture
from models.pipeline import load
from models.runtime import Runtime
from tests.support import servers
from tests.support.programs import free_port, validation_errors, wait_for
from tests.support.studies import of_kind, report_text, send
from training.colposcopy.generate import Lesion, photograph
from training.colposcopy.stain_task import StainTask
from training.data.manifest import Sample, read_manifest, write_manifest
from training.data.pictures import read_picture
from training.fit.trainer import Trainer
from training.recipe import About, Recipe
from training.scoring.prediction import examine, share_assessed
from training.scoring.stains import stain_figures
from training.synthetic.wrapping import as_study

ROUTINE = Clinical(age=40, hpv="positive", cytology="ASC-US", zone="1")
AT_THREE_O_CLOCK = Lesion("HSIL", angle=0, radius=0.13, stretch=1.1)


@pytest.fixture(scope="module")
def data(scopenode, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    assert (
        scopenode(
            "dataset", "generate", "colposcopy", "--out", folder, "--patients", 500, "--rows", 112
        ).exit_code
        == 0
    )
    return folder


@pytest.fixture(scope="module")
def bundle(scopenode, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    (recipe := folder / "recipe.toml").write_text(
        """
        extends = "tiny"
        screen = { copies = 1 }
        [networks]
        classifier = { input_dropout = 0.15, input_size = [32, 48], validations = 1 }
        acetic_segmenter = { steps = 60, validations = 1 }
        iodine_segmenter = { steps = 60, validations = 1 }
        acetic_detector = { steps = 140, validations = 1 }
        iodine_detector = { steps = 100, validations = 1 }
        """
    )
    assert (
        scopenode("train", "colposcopy", "--data", data, "--recipe", recipe, "--out", folder).exit_code == 0
    )
    return Bundle.open(folder)


def case(visible, seed=0, rows=112):
    return [
        photograph(np.random.default_rng(seed), rows, stain, [AT_THREE_O_CLOCK] * (stain in visible))
        for stain in ("acetic", "iodine")
    ]


def summary(pipeline, photographs, clinical=ROUTINE):
    pictures = [Picture(each.pixels, generated=True) for each in photographs]
    outcomes = pipeline.reconsider(pipeline.assess(pictures), pictures.__getitem__, {})
    return pipeline.summarise(outcomes, clinical)


@pytest.mark.slow
def test_all_five_networks_recover_the_planted_answers(bundle):
    figures = {(each.output, each.name): each.value for each in bundle.card.figures}
    assert len(bundle.card.networks) == 5
    assert figures[LSIL, "AUC"] > 0.9
    for stain in "acetic", "iodine":
        assert figures[SIL_AREAS[stain], "pooled Dice"] > 0.7
        assert figures[HSIL_SITES[stain], "recall"] > 0.7


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_the_answer_may_lie_in_the_iodine_image_or_the_clinical_code_alone(bundle, seed):
    pipeline = load(bundle)

    def probability(visible, **changes):
        return summary(pipeline, case(visible, seed), ROUTINE.model_copy(update=changes)).measurements[
            "lsil_probability"
        ]

    assert probability([]) < 0.5
    assert probability(["iodine"]) > 0.5
    assert probability([], cytology="HSIL") > 0.5


@pytest.mark.slow
def test_missing_inputs_are_named_and_never_filled_in(bundle):
    pipeline, photographs = load(bundle), case(["acetic", "iodine"])
    partial = summary(pipeline, photographs[:1], Clinical(age=80))
    assert partial.measurements["lsil_probability"] > 0.5
    assert "no iodine image, age 80, HPV unknown, cytology unknown" in partial.details[0]
    assert partial.not_assessed[SIL_AREAS["iodine"]] == "no usable iodine image"

    glandular = summary(pipeline, photographs, ROUTINE.model_copy(update={"cytology": "AGC"}))
    assert not glandular.measurements
    assert "glandular" in glandular.not_assessed[LSIL]

    pipeline.classifier.tolerant = False  # As the recipe `paper` leaves it.
    assert (
        "needs a usable iodine image, HPV"
        in summary(pipeline, photographs[:1], Clinical(age=40)).not_assessed[LSIL]
    )
    assert (
        "20 to 65"
        in summary(pipeline, photographs, ROUTINE.model_copy(update={"age": 66})).not_assessed[LSIL]
    )


@pytest.mark.slow
def test_what_no_network_answered_is_not_assessed(bundle):
    pipeline = load(bundle)
    pipeline.networks = {"classifier": pipeline.classifier}
    pipeline.outputs = [LSIL]

    found = summary(pipeline, case(["acetic", "iodine"]))

    assert found.statement.endswith("%. Lesion outlines: not assessed (no model installed).")
    assert {each.statement for each in found.outcomes} == {"Not assessed for outlines: no model installed"}


def test_a_sites_reviews_teach_the_stains_of_its_own_colposcope(tmp_path):
    samples = []
    for patient, order in product(range(16), range(3)):
        pixels = photograph(np.random.default_rng(patient), 112, "acetic", []).pixels
        image = tmp_path / f"{patient}-{order}.png"
        # This colposcope's filter leaves a deep red, as no other's does.
        Image.fromarray((pixels * ((1, 0.7, 0.7) if order == 2 else 1)).astype(np.uint8)).save(image)
        samples.append(
            Sample(image, str(patient), order=order, stain="green filter" if order == 2 else "acetic")
        )

    def told(samples):
        task = StainTask(samples, None)
        held_out = [colour_percentiles(task.colours[row].pixels) for row in range(45, 48)]
        return [CLASSES[index] for index in task.fit(range(45), 0)(held_out).argmax(dim=1)]

    assert told(samples) == ["acetic", "acetic", "green filter"]
    assert told([replace(each, stain_guessed=True) for each in samples])[2] == "acetic"


@pytest.mark.slow
def test_evaluate_withholds_the_stain(bundle, data):
    swapped = {"acetic": "iodine", "iodine": "acetic"}
    samples = [replace(each, stain=swapped[each.stain]) for each in read_manifest(data)[:8]]

    examined = examine(load(bundle), samples, range(8))

    assert [each.traits["stain"] for each in examined[0].summary.outcomes] == ["acetic", "iodine"]
    assert (stain_figures(examined)[0].name, stain_figures(examined)[0].value) == ("accuracy", 0)


@pytest.mark.slow
def test_the_node_serves_them_and_reports_anew_when_clinical_data_follow(bundle, tmp_path):
    photographs = case(["acetic", "iodine"], rows=560)
    images = as_study((each.pixels for each in photographs), "colposcopy", generated=True)
    export, port = tmp_path / "laboratory.csv", free_port()
    export.write_text(
        f"Accession No.;Patient ID;HPV;Pap;TZ\n"
        f"{images[0].AccessionNumber};{images[0].PatientID};+;ascus;type III"
    )
    env = {"SCOPENODE_BUNDLES": json.dumps({"colposcopy": str(bundle.folder)})}
    flags = ["--destination", f"PACS@127.0.0.1:{port}", "--allow-research"]
    with servers.storescp(tmp_path / "pacs", port) as stored, servers.node(tmp_path, *flags, env=env) as node:
        send(node.port, images)
        node.wait_for_state(images[0].StudyInstanceUID, "delivered")
        first = stored()
        assert "reported anew: 1" in node.command("clinical", export).stdout
        wait_for(lambda: node.actions(images[0].StudyInstanceUID).count("study.delivered") == 2)
        assert "reported anew: 0" in node.command("clinical", export).stdout

    [report], [updated] = (
        of_kind(first, "SR"),
        [each for each in of_kind(stored(), "SR") if "v2" in each.SeriesDescription],
    )
    assert "Inputs used: acetic image 1, iodine image 2, age unknown, HPV unknown" in report_text(report)
    assert "HPV positive, cytology ASC-US, transformation zone 3" in report_text(updated)
    assert re.search("Sites to consider for biopsy: image . at 3 o'clock", report_text(report))
    assert report_text(updated).count("ALERT: type 3 transformation zone") == 1
    assert MEASURED_PPV.meaning in str(report)
    labels = {seg.SegmentSequence[0].SegmentLabel for seg in of_kind(first, "SEG")}
    assert labels == {"Suspected SIL"}
    circles = [
        item.GraphicData
        for group in report.ContentSequence[-2].ContentSequence
        for item in group.get("ContentSequence", [])
        if item.get("GraphicType") == "CIRCLE"
    ]
    assert 1 <= len(circles) <= 3
    assert any(photographs[0].lesions[0][1][int(y), int(x)] for x, y, _, _ in circles)
    assert [error for result in first for error in validation_errors(result.filename)] == []


@pytest.mark.slow
def test_evaluate_compares_devices_colposcopists_and_stresses(scopenode, bundle, data, tmp_path):
    samples = [
        replace(each, impression="HSIL", device="<b>old" if each.patient[-1] < "5" else "new")
        for each in read_manifest(data)[:140]
    ]
    write_manifest(tmp_path / "manifest.csv", samples)
    scopenode("evaluate", bundle.folder, "--data", tmp_path, "--out", tmp_path, "--stress")
    columns = json.loads((tmp_path / "figures.json").read_text())
    assert {"All images", "<b>old", "new", "No iodine image", "Warmer light"} <= columns.keys()
    impression = {
        each["name"]: each["value"] for each in columns["All images"] if "impression" in each["output"]
    }
    assert (impression["sensitivity"], impression["specificity"]) == (1, 0)
    assert "&lt;b&gt;old" in (tmp_path / "index.html").read_text()


@pytest.mark.slow
def test_the_full_size_networks_take_steps_and_serve(scopenode, data, tmp_path):
    assert scopenode("models", "install", "resnet50.a1_in1k").exit_code == 0
    paper = Recipe.read("colposcopy", "paper")
    # No weight's shape depends on the size of a picture, so they learn from small ones and serve large.
    brief = {"steps": 1, "validations": 1, "batch_size": 2, "input_size": [128, 192]}
    recipe = Recipe.read(
        "colposcopy",
        "paper",
        networks=dict.fromkeys(paper.networks, brief),
        screen={"copies": 1, "input_size": [56, 84]},
    )
    samples = read_manifest(data)[:40]
    trainer = Trainer("colposcopy", samples, [], recipe, tmp_path, Runtime.create())
    normal, diseased = (
        [row for row, each in enumerate(samples) if each.histology == h] for h in ("normal", "HSIL")
    )
    validation = normal[:2] + diseased[:2]
    split = replace(
        trainer.splitter.held_out()[0], train=sorted(set(range(40)) - set(validation)), validation=validation
    )

    pipeline = trainer.fit(split)
    # One step beats no baseline, so `train` would rightly refuse to write this bundle.
    figures = share_assessed(examine(pipeline, samples, validation[:1]))
    trainer.recipe = recipe.model_copy(update={"networks": paper.networks})
    trainer.write(
        pipeline, trainer.outputs, figures, split.train, "One step.", About(name="paper", version="0")
    )

    served = load(Bundle.open(tmp_path))
    assert sum(parameter.numel() for parameter in pipeline.weights.parameters()) > 6 * 23_000_000
    assert served.working_size == 600
    result = summary(served, [replace(case([])[0], pixels=read_picture(each.image)) for each in samples[:2]])
    assert 0 < result.measurements["lsil_probability"] < 1
    assert result.not_assessed == {}
    assert [outcome.traits["stain"] for outcome in result.outcomes] == ["acetic", "iodine"]
