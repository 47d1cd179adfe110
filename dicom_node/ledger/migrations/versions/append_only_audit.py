"""This revision lets the audit log take new rows only, and lets results be purged."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

REFUSAL = "'The audit log is append-only'"


def upgrade() -> None:
    op.add_column("result", sa.Column("purged", sa.Boolean(), server_default=sa.false(), nullable=False))
    if op.get_bind().dialect.name == "postgresql":
        op.execute(
            "CREATE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql "
            f"AS $$ BEGIN RAISE EXCEPTION {REFUSAL}; END $$"
        )
        op.execute(
            "CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON audit_event "
            "EXECUTE FUNCTION refuse_change()"
        )
        return
    # INSERT OR REPLACE removes a row without firing the trigger for DELETE.
    taken = "EXISTS (SELECT 1 FROM audit_event WHERE id = NEW.id OR previous_hash = NEW.previous_hash)"
    for change, condition in ("update", "1"), ("delete", "1"), ("insert", taken):
        op.execute(
            f"CREATE TRIGGER audit_event_{change} BEFORE {change} ON audit_event WHEN {condition} "
            f"BEGIN SELECT RAISE(ABORT, {REFUSAL}); END"
        )
