"""The reference against values worked out from docs/semantics.md."""

import ast
from math import inf, nan
from pathlib import Path

import pytest
import torch

import oracles
from fuser import DataType, FusionDefinition
from fuser.errors import BadIndexError
from oracles.reference import evaluate
from tests.oracles.support import define

LOWEST = -(2**63)


def ints(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype)


def reals(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)


def bools(*values):
    return torch.tensor(values, dtype=torch.bool)


HALF = reals(1.0, 2.0, dtype=torch.float16)
DOUBLE_0D = torch.tensor(2.0, dtype=torch.float64)
EXAMPLES = {
    "int times a float is Double": (lambda o, x: o.mul(x, 0.5), [ints(3)], reals(1.5, dtype=torch.float64)),
    "half arithmetic is Float": (lambda o, x: o.neg(x), [HALF], reals(-1, -2)),
    "abs keeps half": (lambda o, x: o.abs(x), [HALF], HALF),
    "0-d yields to axes": (lambda o, x, y: o.mul(x, y), [reals(3), DOUBLE_0D], reals(6)),
    "a reduction does not yield": (
        lambda o, x, y: o.mul(x, o.sum(y)),
        [reals(3), DOUBLE_0D[None]],
        reals(6, dtype=torch.float64),
    ),
    "casts go through Float": (
        lambda o, x: o.cast(x, DataType.Half),
        [reals(1 + 2**-11 + 2**-40, dtype=torch.float64)],
        HALF[:1],
    ),
    "div truncates and wraps": (lambda o, x, y: o.div(x, y), [ints(-7, LOWEST), ints(2, -1)], ints(-3, LOWEST)),
    "mod follows the dividend": (lambda o, x, y: o.mod(x, y), [ints(-7, LOWEST), ints(2, -1)], ints(-1, 0)),
    "remainder follows the divisor": (lambda o, x: o.remainder(x, -2), [ints(7, -7)], ints(-1, -1)),
    "fmod of a vast quotient": (
        lambda o, x: o.fmod(x, 3 * 2.0**-1000),
        [reals(*[2.0**1000] * 16, dtype=torch.float64)],
        reals(*[2.0**-1000] * 16, dtype=torch.float64),
    ),
    "negative powers": (lambda o, x: o.pow(x, -3), [ints(2, 1, -1, 0)], ints(0, 1, -1, 0)),
    "pow of one half is no sqrt": (lambda o, x: o.eq(o.pow(x, 0.5), inf), [reals(-inf, -1)], bools(1, 0)),
    "gcd is positive": (lambda o, x, y: o.gcd(x, y), [ints(LOWEST, 6), ints(6, LOWEST)], ints(2, 2)),
    "logical shift": (lambda o, x, y: o.logical_right_shift(x, y), [ints(-1, -1), ints(0, 62)], ints(-1, 3)),
    "bools subtract": (lambda o, x, y: o.sub(x, y), [bools(0, 1), bools(1, 1)], bools(1, 0)),
    "not of bools": (lambda o, x: o.bitwise_not(x), [bools(0, 1)], bools(1, 0)),
    "sign of NaN": (lambda o, x: o.sign(x), [reals(nan, -inf)], reals(0, -1)),
    "clamp casts its bounds": (lambda o, x: o.clamp(x, 1.5, 2.5), [ints(0, 9)], ints(1, 2)),
    "pad crops past the end": (lambda o, x: o.pad(x, [-3, 3], 7), [ints(1, 2)], ints(7, 7)),
    "pad shifts": (lambda o, x: o.pad(x, [-1, 1]), [ints(1, 2)], ints(2, 0)),
    "slice clamps": (lambda o, x: o.slice(x, [1], [2**63 - 1], [2**63 - 1]), [ints(1, 2, 3)], ints(2)),
    "empty max": (lambda o, x: o.max(x, [0], True), [reals()], reals(-inf)),
    "empty min of bools": (lambda o, x: o.min(x, [0], True), [bools()], bools(1)),
    "bools sum to Int": (lambda o, x: o.sum(x, [0], True), [bools(1, 1)], ints(2)),
    "variance over zero": (lambda o, x: o.var(x, [0], 5, True), [reals(1, 2)], reals(inf)),
    "variance of one": (lambda o, x: o.var(x, [0], 1, True), [reals(1)], reals(nan)),
    "take broadcasts": (
        lambda o, x, i: o.take_along_axis(x, i, 1),
        [ints([5, 6]), ints([1], [0])],
        ints([6], [5]),
    ),
    "0-d index keeps the axis": (lambda o, x, i: o.index_select(x, i, 0), [ints(5, 6), torch.tensor(1)], ints(6)),
    "iota from sizes": (lambda o, x: o.iota(o.add(o.size(x, 0), 1), 5, -2), [ints(0, 0)], ints(5, 3, 1)),
}


@pytest.mark.parametrize(("build", "inputs", "expected"), EXAMPLES.values(), ids=EXAMPLES)
def test_example(build, inputs, expected):
    fd = define(build, *inputs)
    torch.testing.assert_close(evaluate(fd.program, inputs), [expected], rtol=0, atol=0, equal_nan=True)
    verdict = oracles.check(fd, inputs, [expected])
    assert verdict.ok, str(verdict)
    assert verdict.decided == 1


def test_aliased_inputs_are_written_after_all_reads():
    first, second = reals(1, 2), ints(3, 4)
    with FusionDefinition() as fd:
        handles = fd.from_pytorch(first), fd.from_pytorch(second)
        fd.add_output(handles[0], alias_input=handles[1])
        fd.add_output(handles[1], alias_input=handles[0])
        fd.add_output(fd.ops.set(handles[0]))
        fd.add_output(handles[0])
    old, new = evaluate(fd.program, [first, second])
    assert [each.tolist() for each in (old, new, first, second)] == [[1, 2], [3, 4], [3, 4], [1, 2]]


@pytest.mark.parametrize("bad", [-1, 2])
@pytest.mark.parametrize("run", [evaluate, oracles.expect])
def test_a_bad_index_is_named(run, bad):
    inputs = [reals(1, 2), ints(0, bad)]
    fd = define(lambda ops, table, index: ops.gather(table, index, 0), *inputs)
    with pytest.raises(BadIndexError, match=rf"T2 = gather: index: expected indices from 0 to 1, got {bad} at \[1\]"):
        run(fd.program, inputs)


def test_the_compilers_typing_rules_are_not_consulted():
    """Only the two entry points may import the verifier, which they use to refuse invalid calls."""
    allowed = {"Arg", "Const", "DataType", "Node", "Output", "Program", "Value", "BadIndexError"}
    root = Path(oracles.__file__).parent
    for path in [*root.glob("*.py"), *root.glob("bounds/*.py")]:
        if path.name not in ("expectation.py", "validation.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("fuser"):
                    assert {alias.name for alias in node.names} <= allowed, path.name
