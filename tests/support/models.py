"""The bundles that the project ships, each loaded once."""

from functools import cache

from models.card import Bundle, reference_folder
from models.pipeline import load


@cache
def reference(name):
    return load(Bundle.open(reference_folder(name)))
