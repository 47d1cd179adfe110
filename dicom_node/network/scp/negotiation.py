"""This module reads a caller's request for an association, and works out what the node would accept."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pydicom.uid import UID, ExplicitVRBigEndian
from pynetdicom import build_context
from pynetdicom import pdu_primitives as primitives
from pynetdicom.pdu import A_ASSOCIATE_AC, A_ASSOCIATE_RQ
from pynetdicom.presentation import PresentationContext, negotiate_as_acceptor

from dicom_node import IMPLEMENTATION_UID, IMPLEMENTATION_VERSION
from dicom_node.imaging.image_file import TRANSFER_SYNTAXES
from dicom_node.network import pdus
from dicom_node.network.clients.dimse import UNCOMPRESSED, VERIFICATION
from dicom_node.network.commitment import PUSH_MODEL
from dicom_node.network.pdus import MAX_PDU_BYTES

DICOM_CONTEXT = UID("1.2.840.10008.3.1.1.1")


@dataclass(frozen=True)
class Negotiation:
    """A negotiation holds a caller's AE titles and limits, and the encoded A-ASSOCIATE-AC for it."""

    calling: str
    called: str
    syntaxes: dict[int, UID]
    """This maps the ID of each accepted presentation context to its transfer syntax."""
    max_pdu_bytes: int
    """The caller accepts no larger PDU."""
    acceptance: bytes


@lru_cache(maxsize=32)
def negotiate(encoded_request: bytes) -> Negotiation:
    """Negotiate an A-ASSOCIATE-RQ.

    The outcome is cached, since a peer asks for the same every time, and some call anew for each image.
    """
    pdu = A_ASSOCIATE_RQ()
    pdu.decode(pdus.cleaned(encoded_request))
    request = pdu.to_primitive()
    roles: Any = {
        each.sop_class_uid: (each.scu_role, each.scp_role)
        for each in request.user_information
        if isinstance(each, primitives.SCP_SCU_RoleSelectionNegotiation)
    }
    contexts = []
    agreed_roles: dict[UID | None, Any] = {}
    for proposed in request.presentation_context_definition_list:
        [context], answered_roles = negotiate_as_acceptor([proposed], _supported(proposed), roles)
        contexts.append(context)
        agreed_roles |= {each.sop_class_uid: each for each in answered_roles}

    version = primitives.ImplementationVersionNameNotification()
    version.implementation_version_name = IMPLEMENTATION_VERSION
    answer = primitives.A_ASSOCIATE()
    answer.application_context_name = DICOM_CONTEXT
    answer.calling_ae_title = request.calling_ae_title
    answer.called_ae_title = request.called_ae_title
    answer.presentation_context_definition_results_list = contexts
    answer.maximum_length_received = MAX_PDU_BYTES
    answer.implementation_class_uid = UID(IMPLEMENTATION_UID)
    answer.user_information += [*agreed_roles.values(), version]
    return Negotiation(
        request.calling_ae_title,
        request.called_ae_title,
        {each.context_id or 0: each.transfer_syntax[0] for each in contexts if each.result == 0},
        request.maximum_length_received or MAX_PDU_BYTES,
        A_ASSOCIATE_AC(answer).encode(),
    )


def _supported(proposed: PresentationContext) -> list[PresentationContext]:
    """Return the context that the node supports for a proposed one, or none."""
    sop_class = UID(proposed.abstract_syntax or "")
    if sop_class in (VERIFICATION, PUSH_MODEL):
        context = build_context(sop_class, [*UNCOMPRESSED, ExplicitVRBigEndian])
        if sop_class == PUSH_MODEL:  # The caller reports as its SCP.
            context.scu_role = False
            context.scp_role = True
        return [context]
    # A forwarded study may hold objects of any class, and refusing one can fail the whole transfer.
    if "Storage" in sop_class.name or not sop_class.keyword:
        decodable = [each for each in proposed.transfer_syntax if each in TRANSFER_SYNTAXES]
        return [build_context(sop_class, (decodable or proposed.transfer_syntax)[0])]
    return []
