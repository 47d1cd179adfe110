"""The bundles that the project ships, each loaded once."""

from functools import cache

from models.card import Bundle
from models.pipeline import load
from models.plugins import reference_folder
from models.runtime import Runtime


@cache
def reference(name, device="auto"):
    return load(Bundle.open(reference_folder(name)), Runtime.create(device))
