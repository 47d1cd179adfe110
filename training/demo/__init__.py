"""This package is the demo, which sends generated studies through a node and a small PACS."""
