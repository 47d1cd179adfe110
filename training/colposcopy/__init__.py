"""This package trains and scores the colposcopy networks, and generates pictures for them."""
