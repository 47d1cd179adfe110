"""This module measures a bundle on a manifest, and writes a page that needs no other file."""

import base64
import json
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path

import click
import numpy as np
import torch
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure as Chart
from PIL import Image, ImageOps

from dicom_node.errors import UserError
from dicom_node.results.overlay.annotation import annotated, draw_outline
from models.card import Bundle, Figure
from models.findings import NotAssessed, Pixels
from models.pipeline import Pipeline
from training.data.augment import recolour
from training.data.manifest import Sample
from training.data.pictures import lesions_of, read_picture
from training.evaluate.predictions import write_predictions
from training.evaluate.subgroups import subgroups
from training.fit.task import plan_for
from training.run_folder import hashes_of
from training.scoring.prediction import Examined, Mistake, examine, outcomes, share_assessed
from training.scoring.stains import stain_figures

MISTAKES_SHOWN = 12
# Each shift changes brightness, contrast, saturation, hue, gamma, and the gains of red, green and blue.
COLOUR_SHIFTS = {
    "Brighter and more saturated": (0.3, 0.1, 0.5, 0, -0.2, (0, 0, 0)),
    "Darker and paler": (-0.3, -0.1, -0.4, 0, 0.2, (0, 0, 0)),
    "Warmer light": (0, 0, 0, 0.02, 0, (0.12, 0, -0.15)),
    "Cooler light": (0, 0, 0, -0.01, 0, (-0.1, 0.03, 0.12)),
}


def evaluate(
    bundle: Bundle, pipeline: Pipeline, samples: Sequence[Sample], stress: bool, out: Path
) -> list[Figure]:
    """Measure a bundle's pipeline, write the page and its tables, and return the overall figures."""
    card = bundle.card
    plan = plan_for(card.pipeline)
    outputs = list(card.outputs)
    given = len(samples)
    samples = _unseen(bundle, samples)

    figures = partial(figures_of, bundle)
    examined = examine(pipeline, samples, range(len(samples)))
    devices = sorted({each.samples[0].device for each in examined})
    by_device = {
        device or "Unnamed": figures([each for each in examined if each.samples[0].device == device])
        for device in (devices if len(devices) > 1 else [])
    }
    stressed = {}
    if stress:
        for name, omit in plan.omissions.items():
            remaining = [sample for sample in map(omit, samples) if sample]
            stressed[name] = figures(examine(pipeline, remaining, range(len(remaining))))
        shifts: dict[str, Callable[[Pixels], Pixels]] = {
            name: partial(_shifted, name) for name in COLOUR_SHIFTS
        }
        for name, alter in {**shifts, **plan.obstructions}.items():
            stressed[name] = figures(examine(pipeline, samples, range(len(samples)), alter))
        if plan.stain_task:
            stressed["Stain given"] = figures(
                examine(pipeline, samples, range(len(samples)), stain_given=True)
            )

    overall = figures(examined)
    illustrations = plan.illustrations(examined, outputs)
    worst = sorted(illustrations.mistakes, key=lambda mistake: -mistake.size)[:MISTAKES_SHOWN]
    tables = {"Figures": {"All images": overall}, "By device": by_device}
    for title, groups in subgroups(examined).items():
        tables[title] = {name: figures(group) for name, group in groups.items()}
    tables["Under stress"] = stressed
    page = Environment(loader=PackageLoader("training", "evaluate"), autoescape=True).get_template(
        "evaluation.html"
    )
    out.mkdir(parents=True, exist_ok=True)
    html = page.render(
        card=card,
        images=len(samples),
        left_out=given - len(samples),
        patients=len({each.patient for each in samples}),
        generated=samples[0].generated,
        tables={title: (list(columns), _rows(columns)) for title, columns in tables.items() if columns},
        charts=list(map(_chart, illustrations.charts)),
        mistakes=[(_picture(mistake), mistake.sample.image.name, mistake.caption) for mistake in worst],
        reasons=Counter(
            each.reason for _, each in outcomes(examined) if isinstance(each, NotAssessed)
        ).most_common(),
    )
    (out / "index.html").write_text(html, encoding="utf-8")
    columns = {
        name: [figure.model_dump() for figure in each]
        for table in tables.values()
        for name, each in table.items()
    }
    (out / "figures.json").write_text(json.dumps(columns, indent=2) + "\n")
    write_predictions(examined, out)
    return overall


def figures_of(bundle: Bundle, examined: Sequence[Examined]) -> list[Figure]:
    """Score a bundle's outputs, its stains and the share of images that it assessed."""
    card = bundle.card
    return (
        plan_for(card.pipeline).figures(examined, list(card.outputs))
        + stain_figures(examined)
        + share_assessed(examined)
    )


def _unseen(bundle: Bundle, samples: Sequence[Sample]) -> list[Sample]:
    """Leave out the patients that the bundle learnt from, and generated images beside real ones."""
    learnt = set(bundle.card.training_data.fingerprints)
    seen = {
        sample.patient for sample, each in zip(samples, hashes_of(samples), strict=True) if each in learnt
    }
    unseen = [sample for sample in samples if sample.patient not in seen]
    if not unseen:
        raise UserError(
            f"{bundle.card.title} learnt from all of these patients. Evaluate it on others, or read its card."
        )
    if seen:
        click.echo(f"Left out {len(seen)} patients that the bundle learnt from.", err=True)
    return [sample for sample in unseen if not sample.generated] or unseen


def _shifted(name: str, pixels: Pixels) -> Pixels:
    changes = (torch.tensor(change, dtype=torch.float32).view(1, -1, 1, 1) for change in COLOUR_SHIFTS[name])
    shifted = recolour(torch.tensor(pixels).permute(2, 0, 1)[None] / 255, *changes)
    return np.ascontiguousarray((255 * shifted[0]).round().byte().permute(1, 2, 0).numpy())


def _rows(columns: dict[str, list[Figure]]) -> dict[tuple[str, str], dict[str, Figure]]:
    rows: dict[tuple[str, str], dict[str, Figure]] = {}
    for column, figures in columns.items():
        for figure in figures:
            rows.setdefault((figure.output, figure.name), {})[column] = figure
    return dict(sorted(rows.items(), key=lambda row: row[0][0]))


def _chart(chart: Chart) -> str:
    png = BytesIO()
    chart.savefig(png, format="png", dpi=130)
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def _picture(mistake: Mistake) -> str:
    picture = ImageOps.contain(
        Image.fromarray(read_picture(mistake.sample.image, mistake.sample.frame)), (420, 420)
    )
    if lesions := lesions_of(mistake.sample):
        picture = draw_outline(
            picture, np.asarray(Image.fromarray(lesions.mask).resize(picture.size)), (255, 255, 255)
        )
    if mistake.finding:
        picture = annotated(picture, mistake.finding.with_changes(sites=()))
    jpeg = BytesIO()
    picture.save(jpeg, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
