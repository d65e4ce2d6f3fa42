"""How a segment walks through memory, which is most of what the heuristics go by."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from math import gcd

from fuser.lower.access import ATOMIC_LANES, VECTOR_BYTES, Lanes, has_vector_atomic, load
from fuser.lower.evaluate import Evaluator
from fuser.lower.graph import Buffer, Prim, Scatter
from fuser.lower.index import ONE, ZERO, Div, Expr, Index, Mod, Var, divisions_in, variable
from fuser.lower.predicate import ALWAYS, Predicate
from fuser.lower.scalars import Compute, DataIndex, Load, Scalar, ScalarPool, post_order
from fuser.options import VECTOR_WIDTHS
from fuser.schedule.members import Member, Segment
from fuser.schedule.stages import Stage
from fuser.tuning import FETCH, SECTOR, SHORT_AXIS


@dataclass(frozen=True)
class Access:
    """One load or store."""

    buffer: Buffer
    is_load: bool
    columns: int  # how many in each row make it
    row_step: int  # how far it moves in its buffer for a step to the next row
    column_step: int
    runs: tuple[Expr, ...]  # it jumps at each multiple of these columns
    row_runs: tuple[Expr, ...]  # and of these rows
    transposed_at: Expr | None  # the step in columns that takes it to the next element in memory, if that is far
    transposed_run: Expr | None  # how many such steps it takes before it jumps, if it does
    returns: tuple[Expr, ...]  # those of `runs` that bring it back to the memory where it started
    alignment: int  # each of its runs starts a multiple of this many elements past a boundary of 16 bytes
    most_lanes: int = VECTOR_WIDTHS[-1]  # that are worth having; fewer for an atomic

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
        first, divisions = offset.at({}), divisions_in(offset)
        # Positions that the kernel works out from the index jump where that does.
        for item in post_order(atom for atom in offset.atoms if isinstance(atom, DataIndex)):
            if isinstance(item, Compute) and isinstance(item.uses[0], Expr):
                divisions += divisions_in(item.uses[0])
        runs = tuple(each.divisor for each in divisions if not set(each.numerator.atoms).isdisjoint(next_column))
        row_runs = tuple(each.divisor for each in divisions if row in each.numerator.atoms)
        steps = (abs(offset.at({row: 1}) - first), abs(offset.at(next_column) - first))
        turned = _transposed(_along_positions(offset), buffer.dtype.itemsize, steps[1], runs)
        starts = {run: offset.at(dict.fromkeys(next_column, run.value)) for run in runs}
        returns = tuple(run for run in starts if abs(starts[run] - first) * buffer.dtype.itemsize < FETCH)
        alignment = gcd(*(start + buffer.lead.value for start in (first, *starts.values())))
        length = max((column.high + 1 for column in offset.variables if column in next_column), default=1)
        return Access(buffer, is_load, length, *steps, runs, row_runs, *turned, returns, alignment)

    evaluator = Evaluator(pool, Lanes(), staged, read)
    stores, used = [], {read.stage for member in segment.members.values() for read in member.reads}
    for stage, member in segment.members.items():
        column = columns[member.columns.value].expr
        member.element(evaluator, row.expr, column, ALWAYS)
        # What nothing here uses is stored for a later kernel. A long reduction's results are too few to matter.
        stored = stage.is_output or stage not in used
        if stored and stage.count > 1 and not (stage.reduction and stage.reduction.terms > SHORT_AXIS):
            stores.append(access(stage.buffer, stage.own_trail.offset(member.result_index(row.expr, column)), False))
            if isinstance(stage.prim, Scatter) and stage.prim.combiner:
                stores[-1] = replace(stores[-1], most_lanes=_atomic_lanes(stage.prim, member, row, staged))
    loads = [access(each.buffer, each.offset, True) for each in pool if isinstance(each, Load)]
    return stores + loads, [each for each in pool if not each.variables.isdisjoint(next_column)]


def _atomic_lanes(scatter: Scatter, member: Member, row: Var, staged: Mapping[Prim, Stage]) -> int:
    """Neighbours in the target are best left to adjacent threads, unless one instruction adds a vector of them."""
    if scatter.dtype.itemsize > 4:
        return 1
    lane = Var("lane", ATOMIC_LANES)
    first, second = (member.locate(ZERO, column) for column in (ZERO, ONE))
    if first[scatter.dim] != second[scatter.dim]:  # they go far apart anyway
        return VECTOR_BYTES // scatter.dtype.itemsize
    if not has_vector_atomic(scatter.combiner, scatter.dtype) or member.columns.content % ATOMIC_LANES:
        return 1
    index = member.locate(row.expr, variable("chunk", member.columns.value // ATOMIC_LANES) * ATOMIC_LANES + lane.expr)
    evaluator = Evaluator(ScalarPool(), Lanes(), staged, lambda prim, index, _: Scalar(prim.dtype, *index))
    _, wanted = evaluator.destination(scatter, index, ALWAYS)
    return 1 if lane in wanted.variables else ATOMIC_LANES


def _along_positions(offset: Expr) -> Expr:
    """Where a gather picks from adjacent elements, its reads lie close together the way that its positions do."""
    picks = [atom for atom in offset.atoms if isinstance(atom, DataIndex) and offset.terms.get((atom,)) == 1]
    return next((item.offset for item in post_order(picks) if isinstance(item, Load)), offset)


def _transposed(offset: Expr, itemsize: int, step: int, runs: Iterable[Expr]) -> tuple[Expr | None, Expr | None]:
    """d and m, if `offset` leaves its sector within a few columns, and has a small term x // d or (x // d) % m."""
    shortest = min((run.value for run in runs), default=SECTOR)
    if not step or (step == 1 and shortest * itemsize >= SECTOR):
        return None, None
    for monomial, coefficient in sorted(offset.terms.items(), key=lambda term: abs(term[1])):
        if len(monomial) == 1 and (coefficient == 1 or 0 < coefficient * itemsize <= VECTOR_BYTES):
            (term,) = monomial
            for atom in term.numerator.atoms if isinstance(term, Mod) else monomial:
                if not isinstance(atom, Div) or any(type(inner) is not Var for inner in atom.numerator.atoms):
                    continue
                if (coefficient == 1 and step > 1) or atom.divisor.value >= SECTOR:
                    return atom.divisor, term.divisor if isinstance(term, Mod) else None
    return None, None
