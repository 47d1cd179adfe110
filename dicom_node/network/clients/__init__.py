"""This package holds the clients with which the node calls its peers, by DIMSE or DICOMweb."""
