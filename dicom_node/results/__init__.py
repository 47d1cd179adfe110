"""The DICOM objects that go back to the PACS."""
