"""This package draws the pictures that the console shows."""
