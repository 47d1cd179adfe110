"""This package holds the subcommands of `scopenode` for data sets, training and bundles."""
