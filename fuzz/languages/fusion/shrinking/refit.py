"""Rewrites a case for other sizes, or for fewer axes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from corpus.case import ScalarRecipe, TensorRecipe
from fuser.ir import OPS, Arg, Const, Family, Input, Node, Program, TensorInput, Value
from fuzz.languages.fusion.shrinking.draft import Draft
from fuzz.languages.fusion.shrinking.extents import AxisOf, Extents, Margin, named_args
from fuzz.languages.fusion.shrinking.indices import index_limits, upstream_limits
from fuzz.languages.fusion.shrinking.layouts import axis_flags, redeclared, restrided, with_flags
from fuzz.languages.fusion.shrinking.solver import Name
from fuzz.languages.fusion.shrinking.subject import Subject

Item = TypeVar("Item")
Sizes = Mapping[Name, int]


def with_args(node: Node, **changes: Any) -> Node:
    return Node(node.op, tuple((named_args(node) | changes).values()), node.results)


def resized(subject: Subject, extents: Sequence[Extents], sizes: Sequence[Sizes]) -> Draft:
    """With these `sizes` in each call. Literals follow the first call; whether they suit the rest, `verify` says."""
    draft, program = subject.draft, subject.draft.program

    def shape(name: Value, call: int) -> list[int]:
        return [sizes[call][axis] for axis in extents[call].axes(name)]

    def declare(spec: Input) -> Input:
        if not isinstance(spec, TensorInput):
            return spec
        pairs = zip(spec.shape, shape(spec.value, 0), strict=True)
        return redeclared(spec, [-1 if old == -1 else new for old, new in pairs])

    calls = []
    for number, arguments in enumerate(draft.calls):
        recipes = {spec.value: arguments[spec.value] for spec in program.inputs}
        for spec in program.inputs:
            recipe = recipes[spec.value]
            if isinstance(spec, TensorInput) and isinstance(recipe, TensorRecipe):
                if list(recipe.shape) != shape(spec.value, number):
                    recipes[spec.value] = restrided(recipe, spec, shape(spec.value, number))
            elif spec.value in sizes[number]:
                recipes[spec.value] = ScalarRecipe(sizes[number][spec.value])
        calls.append(recipes)
    bounds = _index_bounds(subject, extents[0], sizes[0])
    nodes = tuple(_resized_node(_rebounded(node, bounds), extents[0], sizes[0]) for node in program.nodes)
    inputs = tuple(map(declare, program.inputs))
    return replace(draft, calls=tuple(calls)).with_program(Program(inputs, nodes, program.outputs))


def _resized_node(node: Node, old: Extents, sizes: Sizes) -> Node:
    args, result, family = named_args(node), node.results[0], OPS[node.op].family

    def update(given: Arg, name: Name, number: int) -> Arg:
        """`number`, unless what is `given` follows `name` by itself."""
        if isinstance(given, Value):
            if old.follows(given, name):
                return given if number == sizes[name] else number
            return given if number == old.number(given) and old.keeps(given, sizes) else number
        return number

    def shape(given: Sequence[Arg]) -> tuple[Arg, ...]:
        pairs = zip(given, old.axes(result), strict=True)
        return tuple(size if old.number(size) == -1 else update(size, axis, sizes[axis]) for size, axis in pairs)

    if family in (Family.BROADCAST, Family.RESHAPE, Family.FACTORY, Family.RANDOM):
        changes: dict[str, Arg] = {name: shape(args[name]) for name in ("shape", "new_shape") if name in args}
        if "length" in args:
            (changes["length"],) = shape([args["length"]])
        return with_args(node, **changes)
    if "k" in args and old.axes(result):
        picked = old.axes(result)[args["dim"]]
        return with_args(node, k=update(args["k"], picked, sizes[picked]))
    if family is Family.PAD:
        widths = []
        for position, width in enumerate(args["pad_widths"]):
            margin = Margin(result, len(old.shape(result)) - 1 - position // 2, position % 2)
            widths.append(update(width, margin, sizes[margin] * (-1 if old.number(width) < 0 else 1)))
        return with_args(node, pad_widths=tuple(widths))
    if family is Family.SLICE and "index" in args:
        margin = Margin(result, args["dim"] % len(old.shape(args["arg"])), 0)
        return with_args(node, index=update(args["index"], margin, sizes[margin]))
    if family is Family.SLICE:
        starts, ends = list(args["start_indices"]), list(args["end_indices"])
        for source in old.axes(args["arg"]):
            dim, before, after = source.dim, Margin(result, source.dim, 0), Margin(result, source.dim, 1)
            if all(sizes[name] == old.system.sizes[name] for name in (source, before, after)):
                continue
            starts[dim] = update(starts[dim], before, sizes[before])
            # An end past the axis means "to the end", which may be another number in each call.
            if old.number(ends[dim]) <= old.system.sizes[source] or sizes[after]:
                ends[dim] = update(ends[dim], source, sizes[source] - sizes[after])
        return with_args(node, start_indices=tuple(starts), end_indices=tuple(ends))
    return node


def _index_bounds(subject: Subject, old: Extents, sizes: Sizes) -> dict[Value, tuple[int, int]]:
    """For each value that an index is computed from, the old and new size of the axis indexed."""
    before = index_limits(subject.draft, old.shape)
    after = index_limits(subject.draft, lambda name: [sizes[axis] for axis in old.axes(name)])
    before, after = (upstream_limits(subject.draft, limits) for limits in (before, after))
    return {name: (before[name], size) for name, size in after.items() if size < before.get(name, size)}


def _rebounded(node: Node, bounds: Mapping[Value, tuple[int, int]]) -> Node:
    """Makes constants follow the axis, in `remainder(index, size)`, `clamp(index, 0, size - 1)` and the like."""
    if node.results[0] not in bounds:
        return node
    old, new = bounds[node.results[0]]

    def follow(arg: Arg) -> Arg:
        if isinstance(arg, Const) and type(arg.value) is int and arg.value >= new:
            return Const(new if arg.value == old or node.op in ("remainder", "mod", "fmod") else new - 1, arg.dtype)
        return arg

    return replace(node, args=tuple(map(follow, node.args)))


def without_axes(subject: Subject, old: Extents, gone: Collection[AxisOf]) -> Draft:
    """Without the axes in `gone`, which are whole lines of axes of size 1."""
    draft, program = subject.draft, subject.draft.program
    axes = _Remaining(old, gone)

    def declare(spec: Input) -> Input:
        if not isinstance(spec, TensorInput):
            return spec
        flags, order = axes.pick(spec.value, axis_flags(spec)), axes.pick(spec.value, spec.stride_order)
        return with_flags(replace(spec, shape=axes.pick(spec.value, spec.shape)), flags, order)

    def narrow(_: int, name: Value, recipe: TensorRecipe) -> TensorRecipe:
        return replace(recipe, shape=axes.pick(name, recipe.shape), strides=axes.pick(name, recipe.strides))

    outputs = tuple(
        replace(output, stride_order=axes.order(output.value, output.stride_order or ()) or None)
        for output in program.outputs
    )
    nodes = tuple(_narrowed_node(node, axes) for node in program.nodes)
    return draft.with_tensors(narrow).with_program(Program(tuple(map(declare, program.inputs)), nodes, outputs))


class _Remaining:
    """Translates lists and axis numbers to a tensor that has lost some axes."""

    def __init__(self, old: Extents, gone: Collection[AxisOf]) -> None:
        self._old, self._gone = old, gone

    def rank(self, name: Value) -> int:
        return len(self._old.shape(name))

    def pick(self, name: Value, items: Sequence[Item]) -> tuple[Item, ...]:
        return tuple(item for dim, item in enumerate(items) if AxisOf(name, dim) not in self._gone)

    def dims(self, name: Value, dims: Sequence[int]) -> tuple[int, ...]:
        kept = self.pick(name, range(self.rank(name)))
        return tuple(kept.index(dim % self.rank(name)) for dim in dims if kept and dim % self.rank(name) in kept)

    def order(self, name: Value, order: Sequence[int]) -> tuple[int, ...]:
        kept = self.pick(name, order)
        return tuple(map(sorted(kept).index, kept))


def _narrowed_node(node: Node, axes: _Remaining) -> Node:
    """Parameters of one name mean the same in every op, so this goes by name."""
    args, result = named_args(node), node.results[0]
    source = args.get("arg", result)
    for name, arg in args.items():
        if arg is None:
            continue
        if name in ("shape", "new_shape", "is_broadcast_dim", "start_indices", "end_indices", "strides"):
            args[name] = axes.pick(result, arg)
        elif name == "stride_order":
            args[name] = axes.order(result, arg)
        elif name == "broadcast_dims":
            args[name] = axes.dims(result, arg)
        elif name == "dims":
            args[name] = axes.dims(source, arg)
        elif name == "dim":
            (args[name],) = axes.dims(source, [arg]) or [arg]
        elif name == "pad_widths":
            dims = [axes.rank(result) - 1 - position // 2 for position in range(len(arg))]
            args[name] = tuple(width for width, dim in zip(arg, dims, strict=True) if axes.dims(result, [dim]))
    return with_args(node, **args)
