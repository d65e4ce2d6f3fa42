"""Runs a graph eagerly where torch's trace of it fails, or is wrong."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import dropwhile
from traceback import walk_tb
from typing import Any

from torch._dynamo.exc import TorchDynamoException
from torch._subclasses.fake_tensor import DynamicOutputShapeException

_LOG = logging.getLogger("fuser.backend")


class MistracedError(Exception):
    """What torch traced is not what the user's code does, and cannot be repaired."""


def or_eagerly(compile_: Callable[[], Callable[..., Any]], eager: Callable[..., Any]) -> Callable[..., Any]:
    """Runs what `compile_` returns, unless that proves mistraced: at once, or in a first call that is undone."""

    def give_up(reason: MistracedError) -> Callable[..., Any]:
        _LOG.warning("a graph runs eagerly, as %s", reason)
        return eager

    try:
        current = compile_()
    except MistracedError as reason:
        return give_up(reason)

    def run(*arguments: Any) -> Any:
        nonlocal current
        try:
            return current(*arguments)
        except MistracedError as reason:
            current = give_up(reason)
        return eager(*arguments)

    return run


@contextmanager
def refusing_untraceable() -> Iterator[None]:
    """Dynamo has traced the graph, so an error of AOTAutograd's own is its fault. One from under our code is ours."""
    try:
        yield
    except (ArithmeticError, AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
        below = dropwhile(lambda name: not name.startswith("torch."), modules)
        is_ours = any(name.startswith("fuser.") for name in below) and not isinstance(
            error, DynamicOutputShapeException
        )
        if isinstance(error, TorchDynamoException) or is_ours:
            raise
        reason = str(error).strip().partition("\n")[0]
        raise MistracedError(f"torch fails to trace it ({type(error).__name__}: {reason:.200})") from error
