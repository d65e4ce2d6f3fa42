"""What an op says of its axes agrees with its type rule, and is enough for those who pick other sizes."""

from dataclasses import replace
from functools import cache
from math import prod
from random import Random

import pytest

from corpus.importer import import_report
from corpus.layouts import call_types
from fuser import FusionError
from fuser.ir import OPS, Axis, TensorType, infer
from fuser.ir.axes import Cut, Fit, Given, Measured, Needed, Padded, Pair, Picked, Product, Sum
from fuser.ir.nodes import axes_of, relations
from fuzz.languages.fusion.grammar import Limits, generate
from fuzz.languages.fusion.shrinking.draft import Draft
from fuzz.languages.fusion.shrinking.passes.shapes import lower_ranks, shrink_extents
from fuzz.languages.fusion.shrinking.subject import Subject

STRUCTURAL = [name for name, op in OPS.items() if not op.pointwise]
FITS = {
    Fit.EQUAL: lambda source, target: source == target,
    Fit.STRETCHES: lambda source, target: source in (1, target),
    Fit.AT_MOST: lambda source, target: source <= target,
    Fit.ANY: lambda *_: True,
}


@cache
def cases(name):
    ops = {name, *{"size": ["reshape"], "cat": ["pad"]}.get(name, [])}
    limits = Limits(ops=ops, max_ops=3 if len(ops) > 1 else 1, max_elements=500, huge=False)
    count = 2 if OPS[name].pointwise else 12 * len(ops) ** 2
    return [generate(Random(seed), limits) for seed in range(count)]


def solved(node, types):
    """The results' shapes by the relations alone, or None if no shapes satisfy them."""
    related = relations(node, types)
    sizes = {axis: types[value].shape[axis.dim] for value in node.operands for axis in axes_of(value, types)}
    for stretching in (False, False, True, True):  # an axis of 1 decides last
        for relation in related:
            sizes = implied(relation, sizes, stretching) | sizes
    shapes = [tuple(sizes[axis] for axis in axes_of(result, types)) for result in node.results]
    valid = all(holds(relation, sizes) for relation in related) and min(sizes.values(), default=0) >= 0
    return shapes if valid else None


def implied(relation, sizes, stretching=True):
    match relation:
        case Pair(source, Fit.EQUAL, target) if source in sizes:
            return {target: sizes[source]}
        case Pair(source, Fit.STRETCHES, target) if source in sizes and (stretching or sizes[source] != 1):
            return {target: sizes[source]}
        case Given(axis, size) if size.number != -1:
            return {axis: size.number}
        case Product(sources, targets) if stretching and (left := [axis for axis in targets if axis not in sizes]):
            return {left[0]: prod(map(sizes.get, sources)) // max(prod(sizes.get(axis, 1) for axis in targets), 1)}
        case Sum(parts, whole):
            return {whole: sum(map(sizes.get, parts))}
        case Padded(source, target, before, after):
            return {target: sizes[source] + before.number + after.number}
        case Cut(source, target, start, end, step):
            return {target: len(range(sizes[source])[start.number : end.number : step.number])}
    return {}


def holds(relation, sizes):
    match relation:
        case Pair(source, fit, target):
            return FITS[fit](sizes[source], sizes[target])
        case Product(sources, targets):
            return prod(map(sizes.get, sources)) == prod(map(sizes.get, targets))
        case Picked(axis, position):
            return position.number < sizes[axis]
        case Measured() | Needed():
            return True
    return all(sizes[axis] == size for axis, size in implied(relation, sizes).items())


def variations(node, types):
    """The operands as they are, and then with each axis in turn longer or shorter. Only size 1 broadcasts."""
    types = {value: found.materialized if found.rank else found for value, found in types.items()}
    yield types
    for value in node.operands:
        for dim, size in enumerate(types[value].shape):
            for other in {size + 1, 2 * size, size // 2, 1} - {0}:
                axes = types[value].axes
                yield types | {value: TensorType(types[value].dtype, (*axes[:dim], Axis.of(other), *axes[dim + 1 :]))}


@pytest.mark.parametrize("name", OPS)
def test_the_relations_allow_what_the_type_rule_allows_and_give_the_same_shapes(name):
    checked = 0
    for case in cases(name):
        types = call_types(case.program, case.calls[0])
        for node in case.program.nodes:
            for varied in variations(node, types) if node.op == name else ():
                try:
                    shapes = [found.shape for found in infer(node, varied, at_call=True)]
                except FusionError:
                    shapes = None
                    if any(0 in varied[value].shape for value in node.operands):
                        continue  # no relation says that a table needs elements
                assert solved(node, varied) == shapes, (node, varied)
                checked += 1
    assert checked


@pytest.mark.parametrize("name", STRUCTURAL)
def test_a_case_stays_valid_with_smaller_or_fewer_axes(name):
    """For one call, since literals follow the first; and with elements, since filling an empty axis is a guess."""
    checked = 0
    for case in cases(name)[:24]:
        subject = Subject.of(Draft.of(replace(case, calls=case.calls[:1])))
        if any(0 in found.shape for found in subject.types[0].values()):
            continue
        for edit in (*shrink_extents(subject), *lower_ranks(subject)):
            if draft := edit.apply(subject, *edit.args):
                checked += bool(call_types(draft.program, draft.call(0)))
    assert checked


def test_a_report_without_inputs_gets_sizes_that_suit_a_select():
    report = """
def fusion(fd):
    T0 = fd.define_tensor(shape=[-1, -1], contiguity=[True, True], dtype=DataType.Float)
    T1 = fd.define_tensor(shape=[7], contiguity=[True], dtype=DataType.Float)
    fd.add_output(fd.ops.add(fd.ops.select(T0, 9, dim=0), T1))
"""
    (found,) = import_report(report.encode())
    assert found.entry.case.calls[0][0].shape == (10, 7)
