"""This package writes the structured documents: the report and the rejection note."""
