"""Data sets: their manifests, pictures, splits, importers and export."""
