"""Failures that a user can act on."""


class UserError(Exception):
    """A command prints it on one line and exits with status 2. `check` shows the two parts apart."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}; {remedy}" if remedy else cause)
        self.cause = cause
        self.remedy = remedy
