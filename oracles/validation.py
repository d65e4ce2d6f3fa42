"""What `fd.validate` does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

import fuser
from fuser.errors import BadIndexError
from fuser.ir import OPS, Const, DataType, Family, Node, Output, Program, Value, verify
from fuser.ir.aliases import written_views
from fuser.ir.arguments import argument_types
from fuser.ir.nodes import named_args
from oracles.bounds.complexes import joined
from oracles.bounds.interval import Bounds
from oracles.bounds.rounding import cast, outward
from oracles.comparison import compare
from oracles.expectation import expect
from oracles.interpreter import matmul_settings
from oracles.intervals import elementwise
from oracles.movement import TooLarge, more_room
from oracles.numerics import Numerics
from oracles.promotion import FLOAT8, NARROW
from oracles.reference import evaluate
from oracles.verdict import Problem, Verdict

# nvFuser's customary absolute tolerances, by the most terms reduced into one element: (terms, Float, Half).
_TOLERANCES = (
    (1, 1.7e-6, 0.0039),
    (4, 2.2e-6, 0.0078),
    (64, 8.6e-6, 0.031),
    (256, 2.2e-5, 0.062),
    (2**10, 5.8e-5, 0.125),
    (2**12, 1.2e-4, 0.25),
    (2**14, 2.5e-4, 0.5),
    (2**16, 5.0e-4, 0.99),
    (2**18, 1.6e-3, 2.0),
    (2**20, 3.4e-3, 4.0),
    (float("inf"), 6.9e-3, 8.0),
)
_LIKE_DIGITS: dict[int | None, torch.dtype] = {11: torch.float16, 8: torch.bfloat16}


def validate(
    program: Program,
    inputs: Sequence[object],
    run: Callable[[], list[Tensor]],
    reference_outputs: Sequence[Tensor] | None = None,
    atomic_sums: bool = False,
) -> list[Tensor]:
    """Returns `run()`, or raises AssertionError with the verdict. An invalid call raises FusionError."""
    try:
        judge = (
            _own_judge(program, inputs, Numerics(atomic_sums=atomic_sums))
            if reference_outputs is None
            else partial(_against_references, program, inputs, reference_outputs)
        )
    except BadIndexError:
        run()  # the fuser's own message comes first, if it reads that index at all
        fuser.synchronize()
        raise
    outputs = run()
    fuser.synchronize()
    if not (verdict := judge(outputs)).ok:
        raise AssertionError(str(verdict))
    return outputs


def _own_judge(program: Program, inputs: Sequence[object], numerics: Numerics) -> Callable[[list[Tensor]], Verdict]:
    """The oracle; or for a call whose bounds it cannot hold, eager's results as references."""
    try:
        return partial(expect(program, inputs, numerics=numerics).judge, inputs_after=inputs)
    except TooLarge as error:
        if any(map(_draws, program.pruned().nodes)):
            raise TooLarge(f"{error}, and eager would draw other random values: pass reference_outputs") from None
    # Eager writes to copies. Each is returned too, to be held against the input that the fuser writes.
    written = [program.inputs[at].value for at in program.written]
    copies: list[Any] = [*inputs]
    for at in program.written:
        given = copies[at]
        copies[at] = given.new_empty_strided(given.shape, given.stride()).copy_(given.detach())
    with more_room():
        references = [*evaluate(program, copies), *(copies[at] for at in program.written)]
    shown = replace(program, outputs=(*program.outputs, *map(Output, written)))
    after: list[Any] = [inputs[at] for at in program.written]
    return lambda outputs: _against_references(shown, inputs, references, [*outputs, *after])


def _draws(node: Node) -> bool:
    dropout = named_args(node).get("dropout_p")
    drops = dropout.value != 0 if isinstance(dropout, Const) else dropout is not None
    return drops or OPS[node.op].family is Family.RANDOM


@more_room()
def _against_references(
    program: Program, inputs: Sequence[object], references: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Verdict:
    if not isinstance(references, list | tuple) or not all(isinstance(each, Tensor) for each in references):
        raise fuser.FusionError(f"reference_outputs: expected a list of tensors, got {references!r:.60}")
    if len(references) != len(outputs):
        return Verdict((Problem("count", f"expected {len(references)} outputs, as referenced, got {len(outputs)}"),))
    problems = [
        compare(f"output {position}", output, _tolerated(reference.detach().to(output.device), output.dtype, *history))
        for position, (output, reference, history) in enumerate(
            zip(outputs, references, _histories(program, inputs), strict=True)
        )
    ]
    return Verdict(tuple(problem for problem in problems if problem is not None))


def _histories(program: Program, inputs: Sequence[object]) -> list[tuple[int, torch.dtype | None]]:
    """For each returned output, the largest product of reduced or scanned extents on a path to it.

    And if a product of matrices on the way may drop digits, the dtype that has as few.
    """
    types = verify(program, argument_types(program, inputs))
    counts = {value: prod(found.shape) for value, found in types.items()}
    terms: dict[Value, int] = {}
    coarse, like = set[Value](), _LIKE_DIGITS.get(matmul_settings(inputs).digits)
    for node in program.nodes:
        most = max((terms.get(value, 1) for value in node.operands), default=1)
        if OPS[node.op].family is Family.REDUCTION:
            most *= max(1, counts[node.operands[0]] // max(1, counts[node.results[0]]))
        elif OPS[node.op].family in (Family.SCAN, Family.MATMUL):
            operand, dim = types[node.operands[0]], node.args[1] if OPS[node.op].family is Family.SCAN else -1
            assert isinstance(dim, int)
            most *= max(1, (operand.shape or (1,))[dim])  # a 0-d tensor is a line of one element
        elif node.op in ("scatter_add", "scatter_prod"):
            index, dim = types[node.operands[1]], node.args[3]
            assert isinstance(dim, int)
            most *= 1 + (index.shape[dim] if index.rank > 1 else prod(index.shape))
        terms.update(dict.fromkeys(node.results, most))
        multiplies = OPS[node.op].family is Family.MATMUL and types[node.operands[0]].dtype.real is DataType.Float
        if multiplies or not coarse.isdisjoint(node.operands):
            coarse.update(node.results)
    views = written_views(program, lambda value: types[value].dtype)
    shown = (Output(views[each].root) if each in views else each for each in program.outputs if each.alias is None)
    values = (program.source_of(output).value for output in shown)
    return [(terms.get(value, 1), like if value in coarse else None) for value in values]


def _tolerated(reference: Tensor, dtype: torch.dtype, terms: int, coarse: torch.dtype | None) -> Bounds:
    """A block at a time, as the float64 temporaries of a billion elements would fill a GPU."""
    return elementwise(lambda part: _around(part.low, dtype, terms, coarse), Bounds(reference, reference))


def _around(reference: Tensor, dtype: torch.dtype, terms: int, coarse: torch.dtype | None) -> Bounds:
    """The customary tolerance around a reference, which for a float output may be of any precision."""
    if dtype.is_complex and reference.is_complex():
        return joined(*(_around(part, dtype.to_real(), terms, coarse) for part in (reference.real, reference.imag)))
    if not (dtype.is_floating_point and reference.is_floating_point()):
        return Bounds.of(reference)
    _, wide, narrow = next(row for row in _TOLERANCES if terms <= row[0])
    like = dtype if dtype in NARROW else coarse or dtype
    absolute = (narrow if like in NARROW else wide) * (10 if like in (torch.bfloat16, *FLOAT8) and terms > 1 else 1)
    relative = absolute / 100 if terms > 1 else 0.0078 if like in NARROW else 2.2e-6
    centre = Bounds.of(reference.double())
    slack = absolute + relative * centre.low.abs().nan_to_num(0, 0)
    allowed = Bounds(centre.low - slack, centre.low + slack, centre.nan)
    return cast(allowed, dtype, skips_rounding=True) if dtype in FLOAT8 else outward(allowed, dtype)
