"""The demo sends generated studies through a node and a small PACS."""
