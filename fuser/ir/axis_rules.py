"""How each op's axes relate to its operands'.

A rule takes the axes of the op's first result, and then the arguments of a valid call. A tensor comes as the list of
its axes, a scalar or an absent tensor as an empty list, and an extent as a `Slot`. It says what an
axis comes from before it says which argument gives its size.
"""

from collections.abc import Iterator, Sequence

from fuser.ir.axes import AxisOf, Cut, Fit, Given, Measured, Needed, Padded, Pair, Picked, Product, Relation, Slot, Sum
from fuser.ir.shape_rules import reduced_dims

Axes = list[AxisOf]
Slots = Sequence[Slot]
Relations = Iterator[Relation]

_ZERO, _ONE = Slot(0, 0), Slot(1, 1)


def _aligned(sources: Axes, targets: Axes, fit: Fit = Fit.EQUAL) -> Relations:
    """Pairs axes up from the right."""
    return (Pair(source, fit, target) for source, target in zip(sources[::-1], targets[::-1], strict=False))


def _along(dim: int, sources: Axes, targets: Axes, others: Fit = Fit.EQUAL) -> Relations:
    """For an op that works along `dim`, and makes that axis longer or shorter."""
    yield Needed([targets[dim]])
    for source, target in zip(sources, targets, strict=True):
        yield Pair(source, Fit.ANY if target == targets[dim] else others, target)


def _needed(*axes: AxisOf) -> Relations:
    return (Needed([axis]) for axis in axes)


def _without(axes: Axes, gone: Axes) -> Axes:
    return [axis for axis in axes if axis not in gone]


def elementwise(out: Axes, *operands: Axes) -> Relations:
    for operand in operands:
        yield from _aligned(operand, out, Fit.STRETCHES)


def like(out: Axes, arg: Axes, *_: object) -> Relations:
    return _aligned(arg, out)


def broadcast(out: Axes, arg: Axes, is_broadcast_dim: Sequence[bool]) -> Relations:
    new = [axis for axis in out if is_broadcast_dim[axis.dim]]
    yield from (Given(axis, _ONE) for axis in new)
    yield from _aligned(arg, _without(out, new))


def expand(out: Axes, arg: Axes, shape: Slots, dims: Sequence[int] | None = None) -> Relations:
    yield from _aligned(arg, out if dims is None else [out[dim] for dim in dims], Fit.STRETCHES)
    yield from map(Given, out, shape)


def reshape(out: Axes, arg: Axes, new_shape: Slots) -> Relations:
    yield Product(arg, out)
    yield from map(Given, out, new_shape)


def squeeze(out: Axes, arg: Axes, dims: Sequence[int], _: bool) -> Relations:
    gone = [arg[dim] for dim in dims]
    yield Needed(gone)
    yield from (Given(axis, _ONE) for axis in gone)
    yield from _aligned(_without(arg, gone), out)


def permute(out: Axes, arg: Axes, dims: Sequence[int]) -> Relations:
    return _aligned([arg[dim] for dim in dims], out)


def slice_(out: Axes, arg: Axes, starts: Slots, ends: Slots, strides: Slots, _: bool) -> Relations:
    return map(Cut, arg, out, starts, ends, strides or [_ONE] * len(arg))


def select(out: Axes, arg: Axes, index: Slot, dim: int) -> Relations:
    yield from (Picked(arg[dim], index), Needed([arg[dim]]))
    yield from _aligned(_without(arg, [arg[dim]]), out)


def pad(out: Axes, arg: Axes, widths: Slots, _: Axes) -> Relations:
    widths = [*widths, *[_ZERO] * 2 * len(arg)]
    return map(Padded, arg[::-1], out[::-1], widths[::2], widths[1::2])


def cat(out: Axes, tensors: Sequence[Axes], dim: int, manual_padding: bool) -> Relations:
    for tensor in tensors:
        yield from _along(dim, tensor, out)
    parts = [tensor[dim] for tensor in tensors]
    yield from (Pair(part, Fit.EQUAL, out[dim]) for part in parts) if manual_padding else [Sum(parts, out[dim])]


def triu(out: Axes, arg: Axes, _: int) -> Relations:
    yield from (*_aligned(arg, out), *_needed(*out[-2:]))


def reduction(out: Axes, arg: Axes, dims: Sequence[int] | None, *_: object) -> Relations:
    gone = [arg[dim] for dim in reduced_dims(dims, len(arg))]
    yield Needed(gone)
    if len(out) < len(arg):
        yield from _aligned(_without(arg, gone), out)
        return
    yield from (Given(out[axis.dim], _ONE) for axis in gone)
    yield from (Pair(axis, Fit.ANY if axis in gone else Fit.EQUAL, out[axis.dim]) for axis in arg)


def line(out: Axes, arg: Axes, dim: int, *_: object) -> Relations:
    """A scan or a sort."""
    if arg:
        yield from (*_aligned(arg, out), Needed([arg[dim]]))


def topk(out: Axes, arg: Axes, k: Slot, dim: int, *_: bool) -> Relations:
    if arg:
        yield from (*_along(dim, arg, out), Cut(arg[dim], out[dim], _ZERO, k, _ONE), Given(out[dim], k))


def gather(out: Axes, arg: Axes, index: Axes, dim: int) -> Relations:
    yield from (*_aligned(index, out), *_along(dim, out, arg, Fit.AT_MOST))


def take_along_axis(out: Axes, arg: Axes, index: Axes, dim: int) -> Relations:
    yield from (*_aligned(index, out, Fit.STRETCHES), *_along(dim, arg, out, Fit.STRETCHES))


def index_select(out: Axes, arg: Axes, index: Axes, dim: int) -> Relations:
    yield from _along(dim, arg, out)
    yield Pair(index[0], Fit.EQUAL, out[dim]) if index else Given(out[dim], _ONE)


def embedding_fwd(out: Axes, index: Axes, weight: Axes, *_: Axes) -> Relations:
    yield from (*_aligned([*index, weight[1]], out), *_needed(*weight))


def scatter(out: Axes, arg: Axes, index: Axes, src: Axes, dim: int) -> Relations:
    yield from _aligned(arg, out)
    if len(index) == len(arg):
        yield from (*_along(dim, index, out, Fit.AT_MOST), *_aligned(index, src, Fit.AT_MOST))
        return
    yield from (*_needed(out[dim], *index), *_aligned(index, src and [src[dim]], Fit.AT_MOST))
    yield from _along(dim, out, src, Fit.AT_MOST) if src else ()


def index_put_accumulate(out: Axes, acc: Axes, index: Axes, value: Axes) -> Relations:
    yield from (*_aligned(acc, out), *_aligned([*index, *out[1:]], value), Needed(out[:1]))


def full(out: Axes, shape: Slots, *_: object) -> Relations:
    return map(Given, out, shape)


def iota(out: Axes, length: Slot, *_: object) -> Relations:
    yield from (Given(out[0], length), Needed(out))


def random(out: Axes, _first: Axes, _second: Axes, shape: Slots, *_: object) -> Relations:
    return full(out, shape)


def matmul(out: Axes, lhs: Axes, rhs: Axes) -> Relations:
    own = [*lhs[-2:-1], *rhs[1:][-1:]]
    yield from (Pair(lhs[-1], Fit.EQUAL, rhs[-2:][0]), *_aligned(own, out), *_needed(lhs[-1], *own))
    yield from elementwise(out[: len(out) - len(own)], lhs[:-2], rhs[:-2])


def linear(out: Axes, arg: Axes, weight: Axes, bias: Axes) -> Relations:
    yield from (*matmul(out, arg, weight[::-1]), *elementwise(weight[:-1], bias))


def sdpfa_fwd(out: Axes, query: Axes, key: Axes, value: Axes, bias: Axes, mask: Axes, *_: Axes) -> Relations:
    yield from _needed(*query[-2:], *value[-2:])
    yield from _aligned([*query[:-2], value[-2], query[-1]], key)
    yield from _aligned(key[:-1], value[:-1])
    yield from _aligned([*query[:-1], value[-1]], out)
    yield from elementwise([*query[:-1], key[-2]], bias, mask)


def sdpfa_bwd(
    out: Axes, incoming: Axes, query: Axes, key: Axes, value: Axes, output: Axes, normalizer: Axes, *_: Axes
) -> Relations:
    yield from sdpfa_fwd(output, query, key, value, [], [])
    yield from (*_aligned(output, incoming), *_aligned(query[:-1], normalizer), *_aligned(query, out))


def size(_: Axes, arg: Axes, dim: int) -> Relations:
    yield from (Measured(arg[dim]), Needed([arg[dim]]))
