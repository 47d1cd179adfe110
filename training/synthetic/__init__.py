"""This package generates pictures and studies, for tests and the demo."""
