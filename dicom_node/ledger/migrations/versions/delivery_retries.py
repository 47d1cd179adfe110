"""This revision tells a destination's passing faults from its refusals, and its answers from silence."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.add_column("delivery", sa.Column("postponements", sa.Integer(), server_default="0", nullable=False))
    op.add_column("delivery", sa.Column("confirmed", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.execute("UPDATE delivery SET confirmed = TRUE WHERE state IN ('stored', 'delivered')")
