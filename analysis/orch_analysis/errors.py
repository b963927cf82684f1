"""The errors that orch raises on purpose. A message names the cause and the fix."""


class OrchError(Exception):
    """Something could not be done."""


class InputError(OrchError):
    """The request or its input cannot be used."""
