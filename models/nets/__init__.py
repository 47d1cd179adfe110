"""This package holds the encoders and layers that the pipelines share."""
