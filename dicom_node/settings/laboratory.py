"""This module defines the settings for laboratory data."""

from dicom_node.settings.peers import Table


class Laboratory(Table):
    """This table says how a laboratory's results are read and matched with studies."""
