"""Errors that are not findings. The command prints any but Skip, and exits with status 2."""


class UsageError(Exception):
    """An argument or an input is wrong."""


class UnavailableError(UsageError):
    """A device or a tool is missing. The message says how to get it."""


class MissingTargetError(UnavailableError):
    """A target is not installed, or does not run on the device."""


class HarnessError(RuntimeError):
    """The machinery that runs cases broke, through no fault of the target."""


class Skip(Exception):
    """A case is beyond what a target or the machine can do. The message is the reason, without sizes or names."""


BISECT_SKIP = 125  # the exit status with which `git bisect run` passes over a commit
