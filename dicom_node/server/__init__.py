"""The running node: its parts, and the periodic tasks that drive them."""
