"""Passes that shrink extents, lower ranks, and make sizes literal."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from corpus.case import ScalarRecipe
from fuser import FusionError
from fuser.ir import OPS, Arg, Const, Family, Input, Node, ScalarInput, Takes, TensorInput, Value
from fuser.ir.axes import AxisOf
from fuser.ir.dtypes import convert
from fuser.ir.nodes import axes_of, named_args, with_args
from fuser.ir.program import map_values
from fuzz.languages.edits import Edit
from fuzz.languages.fusion.shrinking.draft import Draft
from fuzz.languages.fusion.shrinking.extents import Extents, Margin
from fuzz.languages.fusion.shrinking.layouts import redeclared
from fuzz.languages.fusion.shrinking.passes.blocks import Block, blocks
from fuzz.languages.fusion.shrinking.refit import resized, without_axes
from fuzz.languages.fusion.shrinking.solver import Name
from fuzz.languages.fusion.shrinking.subject import Subject

_LARGE = 2**16  # elements in one tensor, from which a run is slow enough to shrink sizes before anything else


@lru_cache(maxsize=2)
def _extents(subject: Subject) -> tuple[Extents, ...]:
    return tuple(Extents(subject, call) for call in range(len(subject.types)))


def _groups(subject: Subject) -> list[tuple[Name, int]]:
    """One name from each group of equal numbers, with its greatest size in any call. Largest first."""
    every = _extents(subject)
    found: dict[Name, tuple[Name, int]] = {}
    for name in every[0].system.sizes:
        if isinstance(name, AxisOf | Margin):
            size = max(extents.system.sizes.get(name, 0) for extents in every)
            found.setdefault(every[0].system.equal.find(name), (name, size))
    return sorted(found.values(), key=lambda pair: -pair[1])


def shrink_large(subject: Subject) -> Iterator[Edit]:
    """Caps every extent of a large case, so that all later attempts are cheap. Not to 1: that changes too much."""
    for types in subject.types:
        if any(math.prod(found.shape) > _LARGE for found in types.values()):
            yield from (Edit(_cap_all, cap) for cap in (4, 16, 64))


def shrink_extents(subject: Subject) -> Iterator[Edit]:
    """Caps every extent and margin at once; then each alone, at a small number or a power of two."""
    groups = _groups(subject)
    if not groups:
        return
    yield from (Edit(_cap_all, cap) for cap in (1, 2, 4, 16, 64) if cap < groups[0][1])
    yield Edit(fill_empty)
    for name, size in groups:
        caps = (0, 1, 2) if isinstance(name, Margin) else (1, 2, 3, *(4**power for power in range(1, 16)))
        yield from _capping(subject, name, [cap for cap in caps if cap < size])


def trim_extents(subject: Subject) -> Iterator[Edit]:
    """Tries sizes that leave the same remainder by a vector or block width, then half, then a binary search."""
    for name, size in _groups(subject):
        digits = [digit for digit in reversed(range(size.bit_length())) if size >> digit & 1]
        same_tail = [width + size % width for width in (4, 16, 64, 256, 1024) if 2 * width <= size]
        below = [(size >> digit << digit) - 1 for digit in digits]
        yield from _capping(subject, name, [*same_tail, size // 2, *below])


def _capping(subject: Subject, name: Name, caps: Sequence[int]) -> Iterator[Edit]:
    # A failure may need sizes that differ from call to call.
    calls = [None, *range(len(subject.types))] if len(subject.types) > 1 else [None]
    return (Edit(_cap_one, name, cap, call) for cap in caps for call in calls)


def _cap_all(subject: Subject, cap: int) -> Draft | None:
    return _capped(subject, [dict.fromkeys(extents.system.sizes, cap) for extents in _extents(subject)])


def _cap_one(subject: Subject, name: Name, cap: int, call: int | None) -> Draft | None:
    return _capped(subject, [{name: cap} if call in (None, number) else {} for number in range(len(subject.types))])


def _capped(subject: Subject, caps: Sequence[Mapping[Name, int]], every: Sequence[Extents] = ()) -> Draft | None:
    every = every or _extents(subject)
    solved = [extents.system.shrunk(wanted) for extents, wanted in zip(every, caps, strict=True)]
    sizes = [each for each in solved if each is not None]
    return resized(subject, every, sizes) if len(sizes) == len(solved) else None


def fill_empty(subject: Subject) -> Draft:
    """Gives empty axes one element, so that a repro has them only if they matter."""
    every = _extents(subject)
    sizes = [
        {name: size or int(isinstance(name, AxisOf)) for name, size in extents.system.sizes.items()}
        for extents in every
    ]
    return resized(subject, every, sizes)


def drop_cat_operands(subject: Subject) -> Iterator[Edit]:
    """Drops operands of a cat, and carries the shorter result on."""
    for node in subject.nodes:
        if OPS[node.op].family is Family.CAT and (count := len(node.operands)) > 2:
            parts = [(0, count // 2), (count // 2, count), *((first, first + 1) for first in range(count))]
            yield from (Edit(_drop_operands, node, *part) for part in parts if count - (part[1] - part[0]) >= 2)


def _drop_operands(subject: Subject, cat: Node, start: int, end: int) -> Draft | None:
    tensors = named_args(cat)["tensors"]
    shorter = with_args(cat, tensors=tensors[:start] + tensors[end:])
    # With the old types, the cat's result is now longer than its operands, and the solver shortens it.
    edited = replace(subject, draft=subject.draft.with_nodes(lambda node: shorter if node == cat else node))
    draft = _capped(edited, [{}] * len(subject.types), [Extents(edited, call) for call in range(len(subject.types))])
    return draft and draft.with_program(draft.program.pruned())


def lower_ranks(subject: Subject) -> Iterator[Edit]:
    """Removes axes of size 1 from every tensor that has them; then longer axes, by shrinking them first."""
    lines = _lines(subject)
    yield Edit(_drop_lines, None)
    yield from (Edit(_drop_lines, line[0], subject.declared[line[0].value].rank) for line in lines)


def _lines(subject: Subject) -> list[list[AxisOf]]:
    """The groups of corresponding axes that no op depends on."""
    extents = _extents(subject)[0]
    lines = defaultdict(list)
    for name in extents.types:
        for axis in axes_of(name, extents.types):
            lines[extents.lines.find(axis)].append(axis)
    return [line for line in lines.values() if extents.needed.isdisjoint(line)]


def _drop_lines(subject: Subject, member: AxisOf | None, _rank: int = 0) -> Draft | None:
    """`_rank` tells this edit from one made before the tensor lost an axis, when `member` meant another."""

    def is_unit(line: list[AxisOf]) -> bool:
        return all(extents.system.sizes[axis] == 1 for extents in _extents(subject) for axis in line)

    lines = [line for line in _lines(subject) if (is_unit(line) if member is None else member in line)]
    if member is not None and not is_unit(lines[0]):
        draft = _capped(subject, [dict.fromkeys(lines[0], 1)] * len(subject.types))
        try:
            subject = subject if draft is None else Subject.of(draft)
        except FusionError:
            return None
        if not is_unit(lines[0]):
            return None
    return without_axes(subject, {axis for line in lines for axis in line})


def make_literal(subject: Subject) -> Iterator[Edit]:
    """Turns scalar inputs into constants, and axes declared -1 into fixed ones, where every call agrees."""
    names = [spec.value for spec in subject.inputs if isinstance(spec, ScalarInput) or -1 in spec.shape]
    yield from (Edit(literal_inputs, block, None) for block in blocks(names))
    for spec in subject.tensor_inputs:
        yield from (Edit(literal_inputs, Block.of(spec.value), dim) for dim, size in enumerate(spec.shape) if size < 0)


def literal_inputs(subject: Subject, block: Container[Value], only_dim: int | None) -> Draft:
    draft, constants = subject.draft, {}

    def declare(spec: Input) -> Input:
        if spec.value not in block:
            return spec
        if isinstance(spec, TensorInput):
            sizes = [set(each) for each in zip(*(recipe.shape for recipe in subject.recipes(spec.value)), strict=True)]
            fixed = [dim for dim, each in enumerate(sizes) if len(each) == 1 and only_dim in (None, dim)]
            return redeclared(spec, [min(sizes[dim]) if dim in fixed else size for dim, size in enumerate(spec.shape)])
        recipes = [call[spec.value] for call in draft.calls]
        if isinstance(recipes[0], ScalarRecipe) and len(set(map(repr, recipes))) == 1:
            constants[spec.value] = Const(convert(recipes[0].value, spec.dtype), spec.dtype)
        return spec

    inputs = tuple(map(declare, subject.inputs))
    nodes = tuple(with_constants(node, constants) for node in subject.nodes)
    return draft.with_program(replace(draft.program, inputs=inputs, nodes=nodes))


def with_constants(node: Node, constants: Mapping[Value, Const]) -> Node:
    """`node` with these scalars spelled out: as plain integers in a shape, and as constants elsewhere."""

    def in_shape(value: Value) -> Arg:
        return int(constants[value].value.real) if value in constants else value

    def elsewhere(value: Value) -> Arg:
        return constants.get(value, value)

    args = (
        map_values(arg, in_shape if Takes.EXTENT in (param.takes, param.takes.item) else elsewhere)
        for param, arg in zip(OPS[node.op].params, node.args, strict=True)
    )
    return replace(node, args=tuple(args))
