"""This package keeps the screens of the room view current."""
