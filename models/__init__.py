"""This package holds the networks, bundles and pipelines, which turn pictures into typed findings."""
