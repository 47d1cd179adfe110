"""ScopeNode: all that faces the hospital."""

__version__ = "0.1.0"
