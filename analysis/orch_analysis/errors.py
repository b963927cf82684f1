"""The one error that analysis raises on purpose."""


class InputError(Exception):
    """Input that cannot be used. The message names the file, the cause and the fix."""
