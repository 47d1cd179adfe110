"""This package holds the subcommands of `scopenode` that run and administer a node."""
