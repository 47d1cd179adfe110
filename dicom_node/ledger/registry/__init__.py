"""The registry of the model bundles that a site has installed."""
