"""Composes index maps backwards, from one element of a result to the loads that it needs."""

from collections.abc import Callable, Container
from math import nan

from fuser.ir import DataType, Kind
from fuser.ir.dtypes import convert
from fuser.lower import graph
from fuser.lower.access import Lanes, load, padded
from fuser.lower.build import with_item
from fuser.lower.graph import Prim
from fuser.lower.index import ZERO, Index
from fuser.lower.opcodes import Own
from fuser.lower.predicate import ALWAYS, NEVER, Predicate
from fuser.lower.scalars import Argument, Checked, Compute, DataIndex, Scalar, ScalarPool


class Evaluator:
    """Turns elements of primitives into scalars. It stops at `staged` primitives, and asks `read` for those.

    Wherever the predicate holds, the index is inside the primitive's shape. Elsewhere the value is unused: it
    may be anything, but computing it touches no memory out of bounds and reports nothing.
    """

    def __init__(
        self,
        pool: ScalarPool,
        lanes: Lanes,
        staged: Container[Prim],
        read: Callable[[Prim, Index, Predicate], Scalar],
    ) -> None:
        self._pool, self._lanes, self._staged, self._read = pool, lanes, staged, read
        self._known: dict[tuple[Prim, Index, Predicate], Scalar] = {}

    def element(self, prim: Prim, index: Index, predicate: Predicate) -> Scalar:
        key = (prim, index, predicate)
        if key not in self._known:
            self._known[key] = self._read(*key) if prim in self._staged else self.compute(*key)
        return self._known[key]

    def compute(self, prim: Prim, index: Index, predicate: Predicate) -> Scalar:
        """Like `element`, but works out a staged `prim` too; for a scan or a store, the element that goes in."""
        pool = self._pool
        match prim:
            case graph.Map():
                operands = [
                    self.element(each, index, predicate) if each.shape else self.element(each, (), ALWAYS)
                    for each in prim.operands
                ]
                return pool.make(Compute, prim.dtype, prim.op, *operands)
            case graph.View():
                moved = prim.source_index(index)
                return self.element(prim.operands[0], moved, predicate.relevant_to(moved))
            case graph.Source():
                return load(pool, prim.buffer, index, predicate, self._lanes)
            case graph.Fill():
                return pool.literal(prim.value, prim.dtype)
            case graph.HostScalar() if prim.dtype.torch.is_complex:
                parts = (pool.make(Argument, DataType.Double, prim.position, part) for part in ("real", "imag"))
                return pool.make(
                    Compute, prim.dtype, Own.CAST, pool.make(Compute, DataType.ComplexDouble, "complex", *parts)
                )
            case graph.HostScalar():
                passed = DataType.Double if prim.dtype.kind is Kind.FLOAT else DataType.Int
                argument = pool.make(Argument, passed, prim.position)
                return argument if passed is prim.dtype else pool.make(Compute, prim.dtype, Own.CAST, argument)
            case graph.Coordinate():
                return pool.make(Compute, prim.dtype, Own.INDEX, prim.of(index))
            case graph.Overlay():
                return self._overlay(prim, index, predicate)
            case graph.Gather():
                return self._gather(prim, index, predicate)
            case graph.Store() | graph.Scan():
                return self.element(prim.operands[0], index, predicate)
        raise AssertionError(f"an index map runs into a {type(prim).__name__} that is not a stage")

    def _overlay(self, prim: graph.Overlay, index: Index, predicate: Predicate) -> Scalar:
        choices: list[tuple[Predicate, Scalar]] = []
        for piece, corner in zip(prim.operands, prim.corners, strict=False):
            moved = tuple(position - start for position, start in zip(index, corner, strict=True))
            inside = predicate
            for position, start, size, whole in zip(moved, corner, piece.shape, prim.shape, strict=True):
                # An edge at or past the result's own needs no test.
                if start.value > 0:
                    inside = inside.requiring(position)
                if start.value + size.value < whole.value:
                    inside = inside.requiring(size - position - 1)
            if inside != NEVER:
                choices.append((inside.beyond(predicate), self.element(piece, moved, inside)))
                if inside == predicate:
                    break
        else:
            if prim.filled:
                choices.append((ALWAYS, self.element(prim.operands[-1], (), ALWAYS)))
        # With no choice left, the predicate itself never holds.
        value = choices.pop()[1] if choices else self._pool.make(Compute, prim.dtype, Own.UNWANTED, predicate)
        for condition, chosen in reversed(choices):
            by_load = padded(self._pool, condition, chosen, value)
            value = by_load or self._pool.make(Compute, prim.dtype, Own.SELECT, condition, chosen, value)
        return value

    def indirect(self, prim: graph.Gather | graph.Scatter, index: Index, predicate: Predicate) -> tuple[Index, Checked]:
        """`index` with the axis that `prim` takes from its positions replaced, and the check of that position."""
        table = prim if isinstance(prim, graph.Scatter) else prim.operands[0]
        extent, position = table.shape[prim.dim], self.element(prim.operands[1], index, predicate)
        checked = self._pool.make(Checked, position, extent, predicate, prim.label)
        at = ZERO if extent.value == 1 else self._pool.make(DataIndex, checked, extent.value).expr
        return with_item(index, prim.dim, at), checked

    def _gather(self, prim: graph.Gather, index: Index, predicate: Predicate) -> Scalar:
        pool, (moved, checked) = self._pool, self.indirect(prim, index, predicate)
        picked, position = self.element(prim.operands[0], moved, predicate), checked.uses[0]
        # A bad position also spoils the element, so that it shows before the report is read.
        spoiled = pool.literal(nan if prim.dtype.kind is Kind.FLOAT else convert(0, prim.dtype), prim.dtype)
        good = pool.make(Compute, DataType.Bool, "eq", checked, position)
        return pool.make(Compute, prim.dtype, Own.SELECT, good, picked, spoiled)
