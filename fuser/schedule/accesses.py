"""How a segment walks through memory, which is most of what the heuristics go by."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fuser.lower.access import Lanes, load
from fuser.lower.evaluate import Evaluator
from fuser.lower.graph import Buffer, Prim, walk
from fuser.lower.index import Atom, Div, Division, Expr, Index, Mod, Var, dot
from fuser.lower.predicate import ALWAYS, Predicate
from fuser.lower.scalars import Load, Scalar, ScalarPool
from fuser.schedule.segments import Segment
from fuser.schedule.stages import Stage


@dataclass(frozen=True)
class Access:
    """One load or store."""

    buffer: Buffer
    is_load: bool
    row_step: int  # how far it moves in its buffer for a step to the next row
    column_step: int
    runs: tuple[Expr, ...]  # it jumps at each multiple of these columns
    row_runs: tuple[Expr, ...]  # and of these rows
    transposed_at: Expr | None  # the step in columns that takes it to the next element in memory, if not 1

    @property
    def itemsize(self) -> int:
        return self.buffer.dtype.itemsize

    @property
    def streams(self) -> bool:
        """Whether every row and column has an element of its own."""
        return bool(self.row_step and self.column_step)


def find_accesses(segment: Segment, staged: Mapping[Prim, Stage]) -> tuple[list[Access], list[Scalar]]:
    """And the scalars that are worked out anew for each column."""
    pool = ScalarPool()
    row = Var("row", segment.rows.value)
    columns = {member.columns.value: Var("column", member.columns.value) for member in segment.members.values()}

    def read(prim: Prim, index: Index, predicate: Predicate) -> Scalar:
        if staged[prim] in segment.members:
            return Scalar(prim.dtype, *index)
        return load(pool, staged[prim].buffer, index, predicate, Lanes())

    next_column = {column: 1 for column in columns.values() if column.high}

    def access(buffer: Buffer, offset: Expr, is_load: bool) -> Access:
        first, divisions = offset.at({}), _divisions(offset)
        runs = tuple(each.divisor for each in divisions if not each.variables.isdisjoint(next_column))
        row_runs = tuple(each.divisor for each in divisions if row in each.variables)
        steps = (offset.at({row: 1}) - first, offset.at(next_column) - first)
        return Access(buffer, is_load, *steps, runs, row_runs, _transposed_at(offset) if steps[1] > 1 else None)

    evaluator = Evaluator(pool, Lanes(), staged, read)
    stores = []
    for stage, member in segment.members.items():
        column = columns[member.columns.value].expr
        member.element(evaluator, row.expr, column, ALWAYS)
        if stage.is_output and not stage.reduction and member.columns.value * segment.rows.value > 1:
            stores.append(access(stage.buffer, dot(member.locate(row.expr, column), stage.buffer.strides), False))
    loads = [access(each.buffer, each.offset, True) for each in pool if isinstance(each, Load)]
    return stores + loads, [each for each in pool if not each.variables.isdisjoint(next_column)]


def _divisions(offset: Expr) -> list[Division]:
    """Those of a loop variable itself. Nested divisions share their numerators, so each is visited once."""
    nested = (atom for atom in walk(offset.atoms, (), _inside) if isinstance(atom, Division))
    return [atom for atom in nested if all(type(inner) is Var for inner in atom.numerator.atoms)]


def _inside(atom: Atom) -> Iterable[Atom]:
    return atom.numerator.atoms if isinstance(atom, Division) else ()


def _transposed_at(offset: Expr) -> Expr | None:
    """d, if `offset` has the term x // d or (x // d) % m."""
    for monomial, coefficient in offset.terms.items():
        if coefficient == 1 and len(monomial) == 1:
            for atom in monomial[0].numerator.atoms if isinstance(monomial[0], Mod) else monomial:
                if isinstance(atom, Div) and all(type(inner) is Var for inner in atom.numerator.atoms):
                    return atom.divisor
    return None
