"""Errors that are the user's or the machine's to fix. The command prints them and exits with status 2."""


class UsageError(Exception):
    """An argument or an input is wrong."""


class UnavailableError(UsageError):
    """A target, a device or a tool is missing. The message says how to get it."""
