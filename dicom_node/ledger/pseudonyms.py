"""The names under which patients leave the node in a data set. Only the ledger links the two."""

from sqlalchemy.orm import Mapped, mapped_column

from dicom_node.ledger.tables import Base


class Pseudonym(Base):
    __tablename__ = "pseudonym"

    patient: Mapped[str] = mapped_column(primary_key=True)
    pseudonym: Mapped[str] = mapped_column(unique=True)
    set_aside: Mapped[bool | None]
    """For validation, in every export, so that no later bundle learns from them."""
