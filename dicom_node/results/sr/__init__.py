"""The structured documents: the report and the rejection note."""
