"""This module sets up a process so that neither its log nor its files expose a patient."""

import logging
import os
import warnings


def protect_patient_data() -> None:
    """Keep new files private, and silence the DICOM libraries, whose messages quote header values."""
    os.umask(0o077)
    for library in "pydicom", "pynetdicom":
        logging.getLogger(library).setLevel(logging.CRITICAL + 1)
        warnings.filterwarnings("ignore", module=library)


def start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    for package in "dicom_node", "workers":
        logging.getLogger(package).setLevel(logging.INFO)
