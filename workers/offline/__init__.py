"""This package is `scopenode analyze`, which runs the workers' path on files, with no server."""
