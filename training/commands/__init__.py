"""The subcommands of `scopenode` for data sets, training and bundles."""
