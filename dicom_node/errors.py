import click


class UserError(click.ClickException):
    """Something that the user can put right. The message names the cause and the remedy."""
