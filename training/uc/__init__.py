"""This package trains and scores the UC network, and generates pictures for it."""
