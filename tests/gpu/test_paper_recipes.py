"""Both papers' recipes train on generated cases, and their bundles serve.

On a GPU they run at full size. Two steps on small pictures keep this code working where there is none.
"""

import csv
import math
from typing import NamedTuple

import pytest

from models.findings import Finding
from models.runtime import Runtime
from training.data.splits import Split
from training.demo.stills import write_stills
from training.fit.trainer import Trainer
from training.recipe import About, Recipe
from training.scoring.prediction import examine, share_assessed
from training.synthetic.generated import write_examinations
from workers.analyst import Analyst
from workers.check_bundle import answers

VALIDATES_EVERY = 4


class Size(NamedTuple):
    device: str
    patients: int
    rows: int
    networks: dict
    screen: dict


FULL = Size("cuda", 40, 600, {"steps": 300, "validations": 6}, {})
REDUCED = Size(
    "cpu",
    20,
    96,
    {"steps": 2, "validations": 2, "batch_size": 3, "input_size": [64, 96], "width": 32},
    {"copies": 1, "input_size": [56, 84], "blocks": [0]},
)


def total_losses(folder):
    """Return the mean loss of each stretch between two validations."""
    rows = csv.DictReader((folder / "curves.csv").read_text().splitlines())
    return [sum(float(row[name]) for name in row.keys() - {"step", "validation"}) for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize(
    "size", [pytest.param(FULL, marks=pytest.mark.gpu), REDUCED], ids=["full", "reduced"]
)
@pytest.mark.parametrize("pipeline", ["uc", "colposcopy"])
def test_the_papers_recipe_learns_and_its_bundle_serves(scopenode, tmp_path, pipeline, size):
    assert scopenode("models", "install", "resnet50.a1_in1k").exit_code == 0
    runtime = Runtime.create(size.device)
    names = list(Recipe.read(pipeline, "paper").networks)
    recipe = Recipe.read(pipeline, "paper", networks=dict.fromkeys(names, size.networks), screen=size.screen)
    samples = write_examinations(pipeline, size.patients, size.rows, 0, tmp_path / "cases")
    held_out = sorted({each.patient for each in samples})[::VALIDATES_EVERY]
    validation = [row for row, each in enumerate(samples) if each.patient in held_out]
    split = Split("split", sorted(set(range(len(samples))) - set(validation)), validation, [])
    trainer = Trainer(pipeline, samples, [], recipe, tmp_path / "bundle", runtime)

    fitted = trainer.fit(split)

    for name in names:
        losses = total_losses(trainer.folder / split.name / name)
        print(f"{pipeline} {name} on {runtime.device} in {runtime.precision_name}: {losses}")
        assert len(losses) == size.networks["validations"]
        assert all(map(math.isfinite, losses))
        assert losses[-1] < losses[0] or size is REDUCED

    # So brief a run may beat no baseline, and `train` would then rightly refuse to write the bundle.
    figures = share_assessed(examine(fitted, samples, validation[:2]))
    trainer.write(fitted, trainer.outputs, figures, split.train, "Brief.", About(name="paper", version="0"))
    (stills := tmp_path / "stills").mkdir()
    write_stills(pipeline, stills)
    served = answers(Analyst(pipeline, trainer.out, runtime=runtime), sorted(stills.iterdir()))
    assert [type(each) for each in served.outcomes] == [Finding] * 4
    assert all(0 <= each.value <= 1 for each in served.outcomes)
    if pipeline == "colposcopy":
        assert 0 <= served.study_measurements["lsil_probability"] <= 1
