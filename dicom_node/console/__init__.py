"""The console is all that the node serves over HTTP: pages, a JSON API, STOW-RS and metrics."""
