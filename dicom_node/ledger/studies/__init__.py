"""The life of a study, from its first image to its expiry."""
