"""This package is the DICOM service class provider (SCP), which peers send images to."""
