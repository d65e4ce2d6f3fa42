"""Rewrites the older spellings of nvFuser's calls into today's, which the op table lists."""

from collections.abc import Sequence, Sized
from numbers import Integral
from typing import Any

from fuser.errors import ArgumentTypeError
from fuser.frontend.handles import Handle, Tensor, Vector
from fuser.ir import DataType, Op, Takes
from fuser.ir.layout import row_major

Args = tuple[object, ...]
Keywords = dict[str, object]

RENAMED_OPS = {"view": "reshape"}

# Old keyword -> the names that it may stand for today; the one that the callee has is meant.
_RENAMED_KEYWORDS = {
    "axes": ("dims",),
    "axis": ("dims", "dim"),
    "dim": ("dims",),
    "keep_dim": ("keepdim",),
    "output_shape": ("shape",),
    "symbolic_sizes": ("shape",),
    "contiguous": ("contiguity",),
    "size": ("shape",),
    "shape": ("new_shape",),
    "arg": ("fill_value",),
    "arg1": ("arg",),
}


def is_list(arg: object) -> bool:
    return isinstance(arg, list | tuple | range | Vector)


def wrap_stride_order(order: Sequence[Any]) -> tuple[Any, ...]:
    """A negative entry counts from the rank. Whatever is invalid stays, for the verifier to name."""
    return tuple(each + len(order) if type(each) is int and -len(order) <= each < 0 else each for each in order)


def _as_flag(arg: object) -> object:
    """The legacy dialect prints its flags as 0 and 1."""
    return bool(arg) if type(arg) is int and arg in (0, 1) else arg


def rename_keywords(keywords: Keywords, names: Sequence[str]) -> Keywords:
    renamed: Keywords = {}
    for key, arg in keywords.items():
        name = key if key in names else next((new for new in _RENAMED_KEYWORDS.get(key, ()) if new in names), key)
        if name in renamed:
            raise ArgumentTypeError(f"{name}: expected one value, got it twice")
        renamed[name] = arg
    return renamed


def bind(names: Sequence[str], args: Args, keywords: Keywords) -> Keywords:
    """Arguments by parameter name, as Python would bind them."""
    if len(args) > len(names):
        raise ArgumentTypeError(f"expected at most {len(names)} arguments ({', '.join(names)}), got {len(args)}")
    bound: Keywords = dict(zip(names, args, strict=False))
    for name, arg in rename_keywords(keywords, names).items():
        if name not in names:
            raise ArgumentTypeError(f"expected arguments among {', '.join(names)}, got {name}=")
        if name in bound:
            raise ArgumentTypeError(f"{name}: expected one value, got it twice")
        bound[name] = arg
    return bound


def bind_op(op: Op, args: Args, keywords: Keywords) -> Keywords:
    """The arguments of a call to `op` in any dialect, by today's parameter names."""
    if op.name in ("reshape", "squeeze"):
        args, keywords = _without_original_shape(op, args, keywords)
    names = _in_older_order(op, args, keywords)
    bound = bind(names, args, keywords)
    if isinstance(bound.get("dims"), DataType) and "dtype" in names and "dtype" not in bound:
        bound["dtype"] = bound.pop("dims")  # sum(x, dtype), which reduces every axis
    for param in op.params:
        arg = bound.get(param.name)
        if param.name == "dims" and isinstance(arg, Integral) and not isinstance(arg, bool):
            bound["dims"] = [arg]
        elif param.takes is Takes.BOOL and param.name in bound:
            bound[param.name] = _as_flag(arg)
        elif param.takes is Takes.BOOLS and isinstance(arg, list | tuple):
            bound[param.name] = [_as_flag(item) for item in arg]
        elif param.takes is Takes.DTYPE and arg is None and not param.required:
            bound[param.name] = param.default
    if op.name == "clamp" and isinstance(clamped := bound.get("arg"), Handle):
        _fill_open_bounds(bound, clamped.dtype())
    order, laid_out = bound.get("stride_order"), bound.get("arg")
    if isinstance(order, list | tuple | range) and isinstance(laid_out, Tensor):
        bound["stride_order"] = wrap_stride_order(order) or row_major(laid_out.ndim)  # for an empty list, any will do
    return bound


def _in_older_order(op: Op, args: Args, keywords: Keywords) -> list[str]:
    """The op's parameters, in the order that the dialect of this call has them."""
    names = [param.name for param in op.params]
    if op.name in ("uniform", "normal") and len(args) > 3 and isinstance(args[3], DataType):
        return [*names[:3], "dtype", *names[3:5]]
    if op.name == "sdpfa_fwd" and len(args) <= 6 and not any(isinstance(arg, Tensor) for arg in args[3:5]):
        # Until 2026 there was no bias or mask. Only `None, None, dropout_p` reads both ways; it counts as the older.
        older = [*names[:3], *names[5:], *names[3:5]]
        if any(arg is not None for arg in args[3:]) and keywords.keys().isdisjoint(older[: len(args)]):
            return older
    return names


def _without_original_shape(op: Op, args: Args, keywords: Keywords) -> tuple[Args, Keywords]:
    """Until 2024 these ops took the operand's own shape second. The operand's type says the same."""
    if "original_shape" in keywords:
        return args, {key: arg for key, arg in keywords.items() if key != "original_shape"}
    named = op.params[1].name in rename_keywords(keywords, [op.params[1].name])
    third = len(args) >= 3 and (op.name == "reshape" or not _is_squeeze_flag(*args[:3]))
    if len(args) >= 2 and is_list(args[1]) and (named or third):
        return (args[0], *args[2:]), keywords
    return args, keywords


def _is_squeeze_flag(arg: object, second: object, third: object) -> bool:
    """A 0 or 1 is an axis only after a list that can be the operand's shape."""
    is_shape = isinstance(arg, Tensor) and isinstance(second, Sized) and len(second) == arg.ndim
    return isinstance(third if is_shape else _as_flag(third), bool)


def _fill_open_bounds(bound: Keywords, dtype: DataType) -> None:
    for name, limit in (("min", dtype.lowest), ("max", dtype.highest)):
        if bound.get(name) is None:
            bound[name] = limit
