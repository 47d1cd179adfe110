"""The pictures that the console shows."""
