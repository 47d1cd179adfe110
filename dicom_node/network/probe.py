"""Asks a destination whether it is there."""

from dicom_node.errors import UserError
from dicom_node.network.link import UnavailableError, link_to
from dicom_node.peers import Destination
from dicom_node.settings import Settings


def probe(settings: Settings, destination: Destination) -> str | None:
    """What is wrong and how to mend it, or None."""
    try:
        link_to(settings, destination).echo()
    except (UnavailableError, UserError) as error:
        return str(error)
    return None
