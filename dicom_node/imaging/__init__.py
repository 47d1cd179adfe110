"""This package reads DICOM images: their headers, their frames, and the pipeline that they belong to."""
