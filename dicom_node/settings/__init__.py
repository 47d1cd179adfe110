"""This package defines the settings of a node, and of its peers."""

from dicom_node.settings.node import Rule, Settings

__all__ = ["Rule", "Settings"]
