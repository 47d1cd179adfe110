"""This module decides which destinations get a study's results, from where its images came."""

from collections.abc import Sequence

from sqlalchemy import Row, delete, select, update
from sqlalchemy.orm import Session, aliased

from dicom_node.ledger import audit
from dicom_node.ledger.tables import Arrival, Delivery, Image, Study
from dicom_node.settings.peers import Destination


def destination_for(origin: str, destinations: Sequence[Destination]) -> str | None:
    """Return the destination that an origin's results go back to: itself, or else the only one there is.

    An HL7 destination counts only where there is no other, so that adding one takes nothing from a PACS.
    """
    archives = [each for each in destinations if not each.hl7]
    itself = [each for each in archives if _is_called(origin, each.ae_title)]
    match itself or archives or destinations:
        case [destination]:
            return destination.ae_title
    return None


def lacks_origins(destination: Destination, destinations: Sequence[Destination]) -> bool:
    """Tell whether an HL7 destination gets nothing: no study comes from it, and it names no origin."""
    return destination.hl7 and not destination.origins and len(destinations) > 1


def destinations_for(origin: str, destinations: Sequence[Destination]) -> set[str]:
    """Return all destinations that get the results of a study which comes from this origin now."""
    own = destination_for(origin, destinations)
    return _naming(origin, destinations) | ({own} if own else set())


def of_study(session: Session, study: Study) -> set[str]:
    """Return the origins of a study's images, but for those in conflict and those pulled for training."""
    return {origin for origin, _ in _arrivals(session, study)}


def recipients(session: Session, study: Study, destinations: Sequence[Destination]) -> set[str]:
    """Return the AE titles that a study's results are owed to. The settings may no longer have them all."""
    titles: set[str] = set()
    for origin, destination in _arrivals(session, study):
        if destination:
            titles |= {destination, *_naming(origin, destinations)}
        else:
            titles |= destinations_for(origin, destinations)
    return titles


def take_over(session: Session, destination: Destination) -> None:
    """Rename a destination's former AE title wherever the ledger owes it something, or has sent it any."""
    former = destination.former_ae_title
    title = destination.ae_title
    other = aliased(Delivery)
    owed_to_both = Delivery.result_id.in_(select(other.result_id).where(other.destination == title))
    sent_to_former = Delivery.result_id.in_(
        select(other.result_id).where(other.destination == former, other.sent)
    )
    session.execute(update(Delivery).where(Delivery.destination == title, sent_to_former).values(sent=True))
    session.execute(delete(Delivery).where(Delivery.destination == former, owed_to_both))
    connection = session.connection()
    renamed = 0
    for table in Delivery, Arrival:
        renaming = update(table).where(table.destination == former).values(destination=title)
        renamed += connection.execute(renaming).rowcount
    if renamed:
        audit.record(session, "destination.renamed", destination=str(destination), former=former)


def _arrivals(session: Session, study: Study) -> Sequence[Row[str, str | None]]:
    counted = Image.study_id == study.id, Image.conflict.is_(None), ~Arrival.for_training
    arrivals = select(Arrival.origin, Arrival.destination).join(Image).where(*counted)
    return session.execute(arrivals.distinct()).all()


def _naming(origin: str, destinations: Sequence[Destination]) -> set[str]:
    """Return the AE titles of the destinations that are this origin, or list it in their `origins`."""
    return {
        each.ae_title
        for each in destinations
        if any(_is_called(origin, name) for name in (each.ae_title, *each.origins))
    }


def _is_called(origin: str, name: str) -> bool:
    return origin in (name, f"account {name.casefold()}")
