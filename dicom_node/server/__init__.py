"""This package runs a node: it starts the parts, and the periodic tasks that drive them."""
