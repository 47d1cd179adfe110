"""This module defines the error by which an action on a study is refused."""

from dicom_node.errors import UserError


class RefusedActionError(UserError):
    """An action does not fit its study. The message holds both in the console and on the command line."""

    def __init__(self, message: str, command_line_hint: str) -> None:
        super().__init__(message)
        self.command_line_hint = command_line_hint
