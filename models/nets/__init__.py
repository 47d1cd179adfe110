"""The encoders and layers that the pipelines share."""
