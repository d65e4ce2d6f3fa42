"""Composes index maps backwards, from one element of a result to the loads that it needs."""

from collections.abc import Callable, Container
from itertools import product
from math import nan

from fuser.ir import DataType, Kind
from fuser.ir.dtypes import convert
from fuser.lower import graph
from fuser.lower.access import Lanes, load, padded
from fuser.lower.build import with_item
from fuser.lower.graph import Prim
from fuser.lower.index import ZERO, Expr, Index, as_expr
from fuser.lower.opcodes import Own
from fuser.lower.predicate import ALWAYS, NEVER, Predicate
from fuser.lower.scalars import Argument, Checked, Compute, DataIndex, Looped, Scalar, ScalarPool, Turn


class Evaluator:
    """Turns elements of primitives into scalars. It stops at `staged` primitives, and asks `read` for those.

    Wherever the predicate holds, the index is inside the primitive's shape. Elsewhere the value is unused: it
    may be anything, but computing it touches no memory out of bounds and reports nothing. A position may be
    loaded from memory that the kernel overwrites, and only the thread that writes it is sure to see the old value.
    `trusted` gives the predicate under which a bad one is reported.
    """

    def __init__(
        self,
        pool: ScalarPool,
        lanes: Lanes,
        staged: Container[Prim],
        read: Callable[[Prim, Index, Predicate], Scalar],
        trusted: Callable[[Scalar], Predicate] = lambda _: ALWAYS,
    ) -> None:
        self._pool, self._lanes, self._staged, self._read, self._trusted = pool, lanes, staged, read, trusted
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
            case graph.Reduce():
                return self._written_out(prim, index, predicate)
            case graph.Ragged():
                (terms, counts), turn = prim.operands, Turn("nth", prim.operands[0].shape[-1].value + 1)
                count, term = (
                    self.element(counts, index, predicate),
                    self.element(terms, (*index, turn.expr), predicate),
                )
                return pool.make(Looped, prim.combiner, turn, count, term)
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
                at = tuple(ZERO if size.value == 1 else each for each, size in zip(moved, piece.shape, strict=True))
                choices.append((inside.beyond(predicate), self.element(piece, at, inside)))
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

    def _written_out(self, prim: graph.Reduce, index: Index, predicate: Predicate) -> Scalar:
        (source,), kept = prim.operands, iter(index)
        choices = [
            map(as_expr, range(extent.value)) if dim in prim.dims else [next(kept)]
            for dim, extent in enumerate(source.shape)
        ]
        total, *terms = (self.element(source, each, predicate) for each in product(*choices))
        for term in terms:
            total = self._pool.make(Compute, prim.dtype, prim.combiner, total, term)
        return total

    def _indirect(
        self, prim: graph.Gather | graph.Scatter, extent: Expr, index: Index, predicate: Predicate
    ) -> tuple[Index, Scalar | None]:
        """`index` with the axis that `prim` takes from its positions replaced; and whether that position is good."""
        pool, good = self._pool, None
        checked = position = self.element(prim.operands[1], index, predicate)
        if prim.label is not None:
            checked = pool.make(Checked, position, extent, predicate & self._trusted(position), prim.label)
            good = pool.make(Compute, DataType.Bool, "eq", checked, position)
        at = ZERO if extent.value == 1 else pool.make(DataIndex, checked, extent.value).expr
        return with_item(index, prim.dim, at), good

    def destination(self, prim: graph.Scatter, index: Index, predicate: Predicate) -> tuple[Index, Scalar]:
        """Where the value at `index` goes, and whether it goes anywhere."""
        moved, wanted = self._indirect(prim, prim.shape[prim.dim], index, predicate)
        assert wanted is not None
        for mask in prim.operands[2:]:
            wanted = self._pool.make(
                Compute, DataType.Bool, "logical_and", wanted, self.element(mask, index, predicate)
            )
        return moved, wanted

    def _gather(self, prim: graph.Gather, index: Index, predicate: Predicate) -> Scalar:
        pool, table = self._pool, prim.operands[0]
        moved, good = self._indirect(prim, table.shape[prim.dim], index, predicate)
        picked = self.element(table, moved, predicate)
        if good is None:
            return picked
        # A bad position also spoils the element, so that it shows before the report is read.
        spoiled = pool.literal(nan if prim.dtype.kind is Kind.FLOAT else convert(0, prim.dtype), prim.dtype)
        return pool.make(Compute, prim.dtype, Own.SELECT, good, picked, spoiled)
