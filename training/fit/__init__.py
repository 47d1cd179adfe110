"""This package holds the trainer, which turns a manifest and a recipe into a bundle."""
