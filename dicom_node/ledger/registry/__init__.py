"""The registry lists the model bundles that a site has installed."""
