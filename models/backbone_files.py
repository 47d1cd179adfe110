"""This module checks the files of public backbones in the user's cache."""

from pathlib import Path

from models.card import Backbone, BundleError, check_installed, file_sha256


def is_intact(backbone: Backbone) -> bool:
    """Tell whether a backbone is installed, and matches its checksum."""
    return backbone.path.is_file() and file_sha256(backbone.path) == backbone.sha256


def verified_path(backbone: Backbone) -> Path:
    """Return a backbone's file, or raise an error that says how to install it."""
    check_installed([backbone])
    if not is_intact(backbone):
        name = backbone.name
        raise BundleError(f"The backbone {name} is damaged. Run `scopenode models install {name}`.")
    return backbone.path
