"""Whose fault it is: the caller's, the machine's or the fuser's."""


class FusionError(RuntimeError):
    """The program or its inputs are invalid."""


class ArgumentTypeError(FusionError, TypeError):
    """A call's arguments do not fit its parameters. Also a TypeError, which is what nvFuser raises."""


class UnsupportedError(FusionError):
    """The program uses a part of nvFuser's API that the fuser does not offer."""


class BadIndexError(FusionError):
    """An index tensor holds a value outside the axis that it indexes."""


class ToolchainError(RuntimeError):
    """Something that running kernels needs is not installed. The message says what to install."""


class InternalError(RuntimeError):
    """A bug in the fuser.

    `stage` is where it showed: "plan", "compile" (the C++ compiler refused generated code) or "run" (the
    emulator or the driver caught a kernel misbehaving). `repro` is a script that reproduces it.
    """

    def __init__(self, reason: str, stage: str = "plan", repro: str = "") -> None:
        super().__init__(reason, stage)
        self.reason = reason
        self.stage = stage
        self.repro = repro

    def __str__(self) -> str:
        text = f"fuser internal error ({self.stage}): {self.reason}"
        if self.repro:
            text += f"\n\nThis is a bug in the fuser. Please report it with this script:\n\n{self.repro}"
        return text
