"""The evaluation and validation of a finished bundle."""
