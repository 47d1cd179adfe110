"""This revision lets an account belong to a provider's user, and be limited to some origins."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.add_column("account", sa.Column("origins", sa.JSON(), server_default="[]", nullable=False))
    op.add_column("account", sa.Column("issuer", sa.String()))
    op.add_column("account", sa.Column("subject", sa.String()))
