"""This package handles data sets: their manifests, pictures, splits, importers and export."""
