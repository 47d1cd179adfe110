"""This package writes the DICOM objects that ScopeNode sends back to the PACS."""
