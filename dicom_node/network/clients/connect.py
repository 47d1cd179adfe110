"""This module chooses the client for a destination, and tests the connection to it."""

from dicom_node.errors import UserError
from dicom_node.network.clients.base import Client, UnavailableError
from dicom_node.settings import Settings
from dicom_node.settings.peers import Destination
lazy from dicom_node.network.clients.dicomweb import DicomWebClient
lazy from dicom_node.network.clients.dimse import DimseClient
lazy from dicom_node.network.clients.mllp import Hl7Client


def probe(settings: Settings, destination: Destination) -> str | None:
    """Return what is wrong with a destination and how to mend it, or None if it answers."""
    try:
        client_for(settings, destination).echo()
    except (UnavailableError, UserError) as error:
        return str(error)
    return None


def client_for(settings: Settings, peer: Destination) -> Client:
    """Return the HL7, DICOMweb or DIMSE client. Only the library that it needs is imported."""
    if peer.hl7:
        return Hl7Client(settings, peer)
    if peer.url:
        return DicomWebClient(settings, peer)
    return DimseClient(settings, peer)
