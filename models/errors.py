"""This is the base of the errors that ScopeNode raises on purpose."""


class ScopeNodeError(Exception):
    """An error of this kind is one that a user can put right. Its message names the cause and the remedy."""
