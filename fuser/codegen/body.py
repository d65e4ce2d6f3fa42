"""Writes scalar expressions as statements, each in the outermost open loop that has all its variables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import count
from math import prod

from fuser.codegen.expressions import combined, expression
from fuser.codegen.text import C_TYPES, index_text, literal, predicate_text, vector_type
from fuser.lower.graph import Buffer
from fuser.lower.index import Clamped, Div, Division, Expr, Symbol, Var, as_expr, flatten
from fuser.lower.opcodes import Own, identity_of
from fuser.lower.predicate import ALWAYS, Predicate
from fuser.lower.scalars import (
    Argument,
    Checked,
    Compute,
    DataIndex,
    Item,
    Literal,
    Load,
    Looped,
    Picked,
    Scalar,
    Straddling,
    expressions_in,
    named_in,
    post_order,
)
from fuser.tuning import DEEPEST_DIVISION

UNROLL = "#pragma unroll"


@dataclass
class _Scope:
    variable: Var | None
    lines: list[str] = field(default_factory=list)
    names: dict[Item, str] = field(default_factory=dict)
    is_lanes: bool = False
    known: Predicate = ALWAYS  # holds for the rest of this turn


def guarded(condition: str, statement: str) -> str:
    return statement if condition == "true" else f"if ({condition}) {statement}"


class Body:
    """The statements of one kernel, and what they turn out to need from its caller."""

    def __init__(self) -> None:
        self.reads: dict[Buffer, None] = {}
        self.symbols: list[Symbol] = []
        self.divisors: dict[Expr, str] = {}  # those that vary, with the names of their reciprocals
        self._nesting = Counter[object]()  # of each division, in others' numerators
        self.arguments: list[Argument] = []
        self.features: set[str] = set()
        self.opcodes: dict[str, None] = {}
        self.largest_index = 0  # of any partial sum in the index arithmetic
        self.statements = 0
        self.checks_indices = False
        self._scopes = [_Scope(None)]
        self._numbers = count()
        self._reloads: dict[Load, str] = {}
        self._reports: list[str] = []  # of bad indices, put off until the end

    def __contains__(self, item: object) -> bool:
        return any(item in scope.names for scope in self._scopes)

    @property
    def lines(self) -> list[str]:
        return self._scopes[0].lines + self._reports

    def line(self, text: str, depth: int = -1) -> None:
        """Adds a statement; to an outer scope, it goes before the loops that are still open."""
        self._scopes[depth].lines.append(text)

    def fresh_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def bind(self, item: Item, name: str) -> None:
        """Says that `name` holds `item` for the rest of the kernel."""
        self._scopes[0].names[item] = name

    def reload(self, load: Load, text: str) -> None:
        """Says that from now on `text` gives `load`, wherever that load's predicate holds."""
        self._reloads[load] = text

    def over_lanes(self, lane: Var | None) -> AbstractContextManager[None]:
        if lane is None:
            return nullcontext()
        name = lane.name
        header = f"for (Index {name} = 0; {name} < {lane.high + 1}; ++{name})"
        return self._nested(_Scope(lane, names={lane: name}, is_lanes=True), (UNROLL, header))

    def branch(self, condition: str) -> AbstractContextManager[None]:
        """Only for lines: whatever `text` defines meanwhile goes before it."""
        return self._nested(_Scope(None), [f"if ({condition})"])

    def loop(self, variable: Var, *header: str) -> AbstractContextManager[None]:
        return self._nested(_Scope(variable, names={variable: variable.name}), header)

    @contextmanager
    def _nested(self, scope: _Scope, header: Sequence[str]) -> Iterator[None]:
        self._scopes.append(scope)
        yield
        self._scopes.pop()
        self._scopes[-1].lines += [*header[:-1], f"{header[-1]} {{", *(f"  {line}" for line in scope.lines), "}"]

    def skip_unless(self, predicate: Predicate) -> None:
        """Goes on to the innermost loop's next turn where `predicate` fails."""
        self.line(f"if (!({self.text(predicate)})) continue;")
        self._scopes[-1].known = predicate
        self.features.add("loop:skips-turns")

    def text(self, value: Scalar | Expr | Predicate) -> str:
        """An expression for `value`, after writing whatever statements it needs."""
        for item in post_order(named_in(value), self, into_loops=False):
            if item not in self:  # a loop's term may have needed it meanwhile
                self._define(item)
        return self._spell(value)

    def load_arguments(self, load: Load) -> str:
        self.reads[load.buffer] = None
        self.features.add(f"load:{load.width * load.dtype.itemsize}-byte{'-vector' * (load.width > 1)}")
        return f"{load.buffer.name}, {self.text(load.offset)}"

    def load_text(self, load: Load) -> str:
        function = f"load_vector<{load.width}>" if load.width > 1 else "load"
        call = self._reloads.get(load) or f"{function}({self.load_arguments(load)})"
        if (condition := self.text(load.predicate)) == "true":
            return call
        self.features.add("load:predicated")
        otherwise = self.text(load.otherwise) if load.otherwise else f"{vector_type(load.dtype, load.width)}{{}}"
        return f"{condition} ? {call} : {otherwise}"

    def _name(self, item: Item) -> str:
        return next(scope.names[item] for scope in self._scopes if item in scope.names)

    def _spell(self, value: Scalar | Expr | Predicate) -> str:
        if isinstance(value, Scalar):
            return self._name(value)
        if isinstance(value, Predicate):
            # A test without a loop's variable may be written outside that loop.
            for scope in [scope for scope in self._scopes if scope.variable in value.variables]:
                value = value.beyond(scope.known)
        for expr in expressions_in(value):
            magnitude = sum(
                abs(factor) * prod(max(atom.high, 1) for atom in atoms) for atoms, factor in expr.terms.items()
            )
            self.largest_index = max(self.largest_index, magnitude + 1)
        return predicate_text(value, self._name) if isinstance(value, Predicate) else index_text(value, self._name)

    def _define(self, item: Item) -> None:
        match item:
            case Literal():
                self.bind(item, literal(item.value, item.dtype))
            case Symbol():
                self.bind(item, f"n{len(self.symbols)}")
                self.symbols.append(item)
                self.features.add("index:symbolic")
            case Argument():
                self.bind(item, item.name)
                self.arguments.append(item)
            case Division():
                self._declare(item, "Index", "i", self._division(item))
                self.features.add("index:division")
            case Clamped():
                self._declare(
                    item, "Index", "i", f"clamp_index<Index>({self._spell(item.raw)}, {self._spell(item.extent)})"
                )
            case Straddling():
                offset, span = map(self._spell, item.uses)
                call = f"load_straddling<{item.width}, Index>({item.buffer.name}, {offset}, {span})"
                self._declare(item, vector_type(item.dtype, item.width), "x", call)
                self.reads[item.buffer] = None
                self.features.add("load:near-end")
            case DataIndex():
                self._declare(item, "Index", "i", self._name(item.checked))
            case Load():
                self._declare(item, vector_type(item.dtype, item.width), "x", self.load_text(item))
            case Picked():
                which, *pieces = map(self._spell, item.uses)
                table = "".join(f"\\{place:o}" for place in item.places)
                self._declare(item, C_TYPES[item.dtype], "v", f'picked("{table}"[{which}], {", ".join(pieces)})')
                self.features.add("load:picked")
            case Looped():
                self._write_looped(item)
            case Checked():
                self._write_checked(item)
            case Compute():
                code = expression(item.op, list(map(self._spell, item.uses)), item.given, item.dtype, item.width)
                self._declare(item, vector_type(item.dtype, item.width), "v", code)
                self.opcodes[item.op] = None
                if item.op is Own.SHIFTED:
                    self.features.add("load:shifted")
            case _:
                raise AssertionError(f"a {type(item).__name__} is used outside the loop that defines it")

    def _write_checked(self, item: Checked) -> None:
        """A report is a branch, and no load after it starts until the position has come from memory.

        So outside all loops, where the rest of the kernel would wait, it is made last.
        """
        position, extent, wanted = map(self._spell, item.uses)

        def call(reports: str) -> str:
            return f'checked_index({position}, {extent}, {reports}, "{item.label}", fault)'

        if self._scope_of(item) is self._scopes[0]:
            self._declare(item, "int64", "v", call("false"))
            self._reports.append(f"{call(wanted)};")
            self.features.add("index:reported-last")
        else:
            self._scopes[0].lines += self._reports  # one of those may be why this one is bad
            self._reports = []
            self._declare(item, "int64", "v", call(wanted))
        self.checks_indices = True
        self.features.add("index:checked")

    def _write_looped(self, item: Looped) -> None:
        """Lanes that take equally many turns go inside its loop, where they can load vectors."""
        depth = max(
            at
            for at, scope in enumerate(self._scopes)
            if not at or scope.variable in (item.count if scope.is_lanes else item).variables
        )
        self._scopes, inner = self._scopes[: depth + 1], self._scopes[depth + 1 :]
        lanes = [scope.variable for scope in inner if scope.variable and scope.variable in item.variables]
        name, turn = self.fresh_name("total"), item.turn.name
        which = flatten([lane.expr for lane in lanes], [as_expr(lane.high + 1) for lane in lanes])
        total = f"{name}[{index_text(which, lambda lane: lane.name)}]"  # type: ignore[attr-defined]
        self.line(f"{C_TYPES[item.dtype]} {name}[{prod(lane.high + 1 for lane in lanes)}];")
        self.line(f"fill({name}, {literal(identity_of(item.combiner, item.dtype), item.dtype)});")
        header = f"for (Index {turn} = 0; {turn} < {self._spell(item.count)}; ++{turn})"
        with self.loop(item.turn, header), ExitStack() as loops:
            for lane in lanes:
                loops.enter_context(self.over_lanes(lane))
            self.line(f"{total} = {combined(item.combiner, total, self.text(item.term), item.dtype)};")
        self._scopes[depth].names[item] = total
        self._scopes += inner

    def _division(self, item: Division) -> str:
        numerator, divisor = self._spell(item.numerator), self._spell(item.divisor)
        depth = self._nesting[item] = 1 + max(map(self._nesting.__getitem__, item.numerator.atoms), default=0)
        if depth % DEEPEST_DIVISION == 0:
            numerator = f"opaque<Index>({numerator})"
        arguments = f"{numerator}, {divisor}"
        if not item.divisor.is_constant:
            arguments += f", {self.divisors.setdefault(item.divisor, f'r{len(self.divisors)}')}"
        return f"{'index_div' if isinstance(item, Div) else 'index_mod'}<Index>({arguments})"

    def _scope_of(self, item: Item) -> _Scope:
        return next((scope for scope in reversed(self._scopes) if scope.variable in item.variables), self._scopes[0])

    def _declare(self, item: Item, c_type: str, prefix: str, code: str) -> None:
        scope = self._scope_of(item)
        scope.names[item] = self.fresh_name(prefix)
        scope.lines.append(f"const {c_type} {scope.names[item]} = {code};")
        self.statements += 1
