"""Reads every form of `define_tensor` into one TensorInput."""

from numbers import Integral

from fuser.errors import ArgumentTypeError, FusionError
from fuser.frontend.dialects import Args, Keywords, bind, wrap_stride_order
from fuser.ir import DataType, TensorInput, Value
from fuser.ir.layout import compute_tensor_descriptor, innermost_first, row_major
from fuser.ir.verify import blame, check_dtype


def declare_tensor(value: Value, args: Args, keywords: Keywords) -> TensorInput:
    """Its dtype may be UInt64, which no Program holds."""
    if "ndims" in keywords or (args and isinstance(args[0], Integral)):
        bound = bind(("ndims", "dtype", "is_cpu"), args, keywords)
        (rank,) = integers("ndims", [bound["ndims"]])
        if not 0 <= rank <= 64:
            raise FusionError(f"ndims: expected 0 to 64, got {rank}")
        bound["shape"] = [-1] * rank
    elif "sizes" in keywords or "strides" in keywords or _has_strides(args):
        bound = bind(("sizes", "strides", "dtype", "static_sizes", "is_cpu"), args, keywords)
        sizes, strides = integers("sizes", bound.get("sizes")), integers("strides", bound.get("strides"))
        if any(number < 0 for number in sizes + strides):
            raise FusionError(f"expected sizes and strides of 0 or more, got {list(sizes)} and {list(strides)}")
        bound["contiguity"], bound["stride_order"] = compute_tensor_descriptor(sizes, strides)
        bound["shape"] = [size if size == 1 or bound.get("static_sizes") else -1 for size in sizes]
    else:
        bound = bind(("shape", "contiguity", "dtype", "is_cpu", "stride_order"), args, keywords)

    shape = integers("shape", bound.get("shape"))
    unsigned = bound.get("dtype") is DataType.UInt64
    if unsigned and shape == (2,) and bound.get("contiguity") in ((), []):
        shape = ()  # Thunder declares attention's seed with the shape of nvFuser's, and the flags of the fuser's
    order = read_stride_order(bound.get("stride_order")) or row_major(len(shape))
    # A wrong order or count of flags is the verifier's to refuse, so that a Program can hold the mistake.
    in_memory = [shape[dim] for dim in reversed(innermost_first(order))] if len(order) == len(shape) else list(shape)
    with blame("dtype"):
        dtype = DataType.UInt64 if unsigned else check_dtype(bound.get("dtype", DataType.Float))
    contiguity = _contiguity(bound.get("contiguity", False), in_memory)
    return TensorInput(value, shape, contiguity, dtype, order, bool(bound.get("is_cpu", False)))


def integers(name: str, items: object) -> tuple[int, ...]:
    if isinstance(items, list | tuple | range) and all(_is_integer(item) for item in items):
        return tuple(int(item) for item in items)
    raise ArgumentTypeError(f"{name}: expected a list of integers, got {items!r}")


def read_stride_order(order: object) -> tuple[int, ...] | None:
    """None and an empty list both leave the order open."""
    return None if order is None else wrap_stride_order(integers("stride_order", order)) or None


def _is_integer(item: object) -> bool:
    return isinstance(item, Integral) and not isinstance(item, bool)


def _has_strides(args: Args) -> bool:
    """For rank 0 both forms start with two empty lists, and only the fifth argument tells them apart."""
    if len(args) < 2 or not isinstance(args[1], list | tuple):
        return False
    return any(map(_is_integer, args[1])) or (not args[1] and len(args) == 5 and isinstance(args[4], bool))


def _contiguity(flags: object, sizes: list[int]) -> tuple[bool | None, ...]:
    """One flag for each of `sizes`, which are in memory order. Size 1 always gets None, whatever the dialect."""
    if isinstance(flags, bool):
        flags = [flags] * len(sizes)
    if not isinstance(flags, list | tuple) or not all(flag is None or isinstance(flag, bool) for flag in flags):
        raise ArgumentTypeError(f"contiguity: expected a bool, or a list of True, False and None, got {flags!r}")
    if len(flags) != len(sizes) and len(flags) == sum(size != 1 for size in sizes):
        rest = iter(flags)
        flags = [None if size == 1 else next(rest) for size in sizes]
    if len(flags) != len(sizes):
        return tuple(flags)
    return tuple(None if size == 1 else flag for size, flag in zip(sizes, flags, strict=True))
