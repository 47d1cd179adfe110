"""This module finds the installed pipelines: ScopeNode's own, and those that other packages add."""

import re
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Annotated

from pydantic import GetPydanticSchema
from pydantic_core import core_schema

from models.errors import ScopeNodeError
from models.spec import PipelineSpec

ENTRY_POINT_GROUP = "scopenode.pipelines"
# They are named here, not in the package's metadata, so that a checkout runs without being installed.
BUILT_IN = (
    EntryPoint("uc", "models.uc.spec:SPEC", ENTRY_POINT_GROUP),
    EntryPoint("colposcopy", "models.colposcopy.spec:SPEC", ENTRY_POINT_GROUP),
)
NAME_PATTERN = r"^[a-z][a-z0-9_]{0,19}$"
RESERVED_NAMES = ("hold", "ignore", "unknown")
"""Routing gives these to studies that have no pipeline."""
RESERVED_KEYS = "bhox "
"""The review page uses these keys for every pipeline."""
RESERVED_LABELS = {"unclear", "summary", "reviewer", "image", "patient", "examination", "order", "frame"}
RESERVED_LABELS |= {"reviewed_at", "device", "generated", "split", "region", "frames"}
"""A review or a manifest has fields of these names."""
MAX_MEANING_LENGTH = 64
CODED_FIELDS = ("measurements", "traits", "segments", "biopsy_sites")


class PluginError(ScopeNodeError):
    """An installed package offers a pipeline that cannot be used."""


def find_specs() -> dict[str, PipelineSpec]:
    """Load each pipeline's spec, by name. A faulty one is an error, since its studies would be misrouted."""
    specs: dict[str, PipelineSpec] = {}
    added = sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry_point: entry_point.name)
    for entry_point in (*BUILT_IN, *added):
        try:
            spec = entry_point.load()
            _check(entry_point.name, spec, specs)
        except Exception as error:  # Another package's module may raise anything.
            raise PluginError(
                f"The pipeline {entry_point.name} ({entry_point.value}) cannot be used: {error}. "
                "Correct or uninstall its package."
            ) from error
        specs[entry_point.name] = spec
    return specs


def _check(name: str, spec: object, others: dict[str, PipelineSpec]) -> None:
    if not isinstance(spec, PipelineSpec):
        raise TypeError("it is not a PipelineSpec")
    if not re.match(NAME_PATTERN, name):
        raise ValueError("its name must be up to 20 lower-case letters, digits or underscores")
    if name in others or name in RESERVED_NAMES:
        raise ValueError("its name is taken")
    if re.search(spec.routing_words, ""):
        raise ValueError("its routing words match every study")
    if not spec.questions:
        raise ValueError("it needs a question for reviewers")
    if taken := RESERVED_LABELS.intersection(spec.questions):
        raise ValueError(f"no label may be named {min(taken)}")
    keys = [choice.key for question in spec.questions.values() for choice in question.choices]
    keys += RESERVED_KEYS
    if len(set(keys)) < len(keys):
        raise ValueError("each choice needs a key of its own, other than B, H, O, X and Space")
    codes = [spec.anatomy, *spec.measurements.values(), *spec.traits.values(), *spec.biopsy_sites.values()]
    texts = [code.meaning for code in codes]
    for segment in spec.segments.values():
        texts += [segment.label, segment.category.meaning, segment.type.meaning]
    if len(longest := max(texts, key=len)) > MAX_MEANING_LENGTH:
        raise ValueError(f'"{longest}" is longer than the {MAX_MEANING_LENGTH} characters that DICOM allows')
    for other_name, other in others.items():
        for field in CODED_FIELDS:
            for key, meaning in getattr(spec, field).items():
                if getattr(other, field).get(key, meaning) != meaning:
                    raise ValueError(f"{key} in its {field} means something else in {other_name}")


def one_of(*choices: str) -> GetPydanticSchema:
    """Make pydantic accept only these strings, like a `Literal` whose values are known only at run time."""
    return GetPydanticSchema(lambda *_: core_schema.literal_schema(list(choices)))


SPECS = find_specs()
PIPELINES = tuple(SPECS)
TRAINABLE_PIPELINES = tuple(name for name, spec in SPECS.items() if spec.training_package)
PipelineName = Annotated[str, one_of(*PIPELINES)]


def reference_folder(pipeline: PipelineName) -> Path:
    return SPECS[pipeline].reference_bundle


def training_package(pipeline: PipelineName) -> str:
    if not (package := SPECS[pipeline].training_package):
        raise PluginError(f"The {pipeline} pipeline offers no training or evaluation. See its own package.")
    return package
