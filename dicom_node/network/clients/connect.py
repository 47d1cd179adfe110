"""This module chooses the client for a destination, and tests the connection to it."""

from dicom_node.errors import UserError
from dicom_node.network.clients.base import Client, UnavailableError
from dicom_node.settings import Settings
from dicom_node.settings.peers import Destination


def probe(settings: Settings, destination: Destination) -> str | None:
    """Return what is wrong with a destination and how to mend it, or None if it answers."""
    try:
        client_for(settings, destination).echo()
    except (UnavailableError, UserError) as error:
        return str(error)
    return None


def client_for(settings: Settings, peer: Destination) -> Client:
    """Return the DICOMweb or DIMSE client. Only the library that it needs is imported."""
    if peer.url:
        from dicom_node.network.clients.dicomweb import DicomWebClient

        return DicomWebClient(settings, peer)
    from dicom_node.network.clients.dimse import DimseClient

    return DimseClient(settings, peer)
