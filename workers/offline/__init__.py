"""`scopenode analyze` runs the workers' path on files, with no server."""
