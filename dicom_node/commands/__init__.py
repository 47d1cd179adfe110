"""The subcommands of `scopenode` that run and administer a node."""
