"""This revision stores a review's labels by name, so that any pipeline can have labels of its own."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

LABEL_COLUMNS = {"uc": sa.Boolean, "mayo": sa.Integer, "location": sa.String, "stain": sa.String}


def upgrade() -> None:
    op.add_column("review", sa.Column("labels", sa.JSON(), server_default="{}", nullable=False))
    old_columns: list[sa.ColumnClause[object]] = [
        sa.column(name, kind) for name, kind in LABEL_COLUMNS.items()
    ]
    review = sa.table("review", sa.column("labels", sa.JSON), *old_columns)
    # There are only some dozens of different combinations, however many reviews there are.
    for values in op.get_bind().execute(sa.select(*old_columns).distinct()).all():
        is_alike = [column == value for column, value in zip(old_columns, values, strict=True)]
        labels = {name: value for name, value in zip(LABEL_COLUMNS, values, strict=True) if value is not None}
        op.execute(sa.update(review).where(*is_alike).values(labels=labels))
    for name in LABEL_COLUMNS:
        op.drop_column("review", name)
