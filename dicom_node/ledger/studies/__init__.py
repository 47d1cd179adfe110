"""This package follows the life of a study, from its first image to its expiry."""
