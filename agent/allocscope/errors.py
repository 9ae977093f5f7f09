"""Failures that a user can act on."""


class UserError(Exception):
    """One line that names the cause and the remedy. The command prints it and exits with status 2."""
