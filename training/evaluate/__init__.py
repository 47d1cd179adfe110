"""This package evaluates and validates a finished bundle."""
