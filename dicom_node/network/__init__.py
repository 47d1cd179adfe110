"""This package receives images from peers, and sends results and audit messages to them."""
