"""The bundles that the project ships, each loaded once."""

from functools import cache

from models.card import Bundle
from models.pipeline import load
from models.plugins import reference_folder


@cache
def reference(name):
    return load(Bundle.open(reference_folder(name)))
