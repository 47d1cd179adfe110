"""Generated pictures and studies, for tests and the demo."""
