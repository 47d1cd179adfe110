"""Networks, bundles and pipelines: pictures in, typed findings out."""
