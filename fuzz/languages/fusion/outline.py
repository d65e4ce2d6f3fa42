"""What is left of a case without its sizes and values: enough to ask whether one holds another."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from corpus.case import Case
from fuser import FusionError
from fuser.ir import OPS, Const, DataType, Family, Kind, Program, ScalarInput, TensorInput, TensorType, Value, verify
from fuzz.languages.fusion.features import features

_ANY_POINTWISE = "pointwise"
_ELEMENTWISE = (Family.POINTWISE, Family.CAST, Family.IDENTITY)
_MAX_STEPS = 20_000  # of one search, which is exponential at worst

# The minimizer removes each of these if it can, so one that is left in a minimal case is part of the bug.
_CONDITIONS = (
    "option:", "dtype:Half", "dtype:BFloat16", "dtype:Double", "dtype:Int8", "dtype:Int16", "dtype:Int32", "dtype:UInt",
    "input:extent-0", "input:permuted", "input:gapped", "input:expanded", "input:overlapping", "input:offset",
    "input:passed-twice", "input:cpu-tensor", "input:special-values", "input:long-reduction", "input:past-2^31",
    "form:output-stride-order", "form:computed-size", "form:strided-slice", "family:empty-extent",
    "family:inplace-update", "family:live-output", "family:pad-negative", "form:output-twice", "form:dead-code",
    "input:scalar", "form:scalar-op", "dtype:Bool", "dtype:Float8", "dtype:Complex",
)  # fmt: skip


@dataclass(frozen=True)
class Outline:
    """Part of a campaign's stored format."""

    ops: list[str]
    feeders: list[list[int]]  # for each op, the earlier ones whose results it reads
    conditions: list[str]

    @staticmethod
    def of(case: Case, present: frozenset[str] = frozenset(), literal: bool = False) -> "Outline":
        """`present` is the case's features, if they are at hand.

        With `literal`, what the minimizer never tests is a condition too, though it may be no part of the bug.
        """
        nodes = case.program.nodes
        makers: dict[Value, int] = {}
        feeders = []
        for position, node in enumerate(nodes):
            feeders.append(sorted({makers[value] for value in node.operands if value in makers}))
            makers.update(dict.fromkeys(node.results, position))
        present = present or features(case)
        conditions = {feature for feature in present if feature.startswith(_CONDITIONS)}
        conditions.update(_declared_conditions(case), *map(_implied_conditions, present))
        if literal:
            conditions.update(_untested_conditions(case.program, present))
        return Outline([node.op for node in nodes], feeders, sorted(conditions))

    def contains(self, part: "Outline") -> bool:
        """Whether this meets the conditions of `part`, and has its ops, each downstream of those that feed it there.

        Other ops may lie between them, since minimizing joins ops that were apart.
        """
        lacking = Counter(part.ops) - Counter(self.ops)
        if lacking.keys() - {_ANY_POINTWISE} or not set(part.conditions) <= set(self.conditions):
            return False
        return any(len(places) == len(part.ops) for places in islice(self._placements(part), _MAX_STEPS))

    def widened(self, other: "Outline") -> "Outline | None":
        """One outline for both, if they differ only in which pointwise ops they have."""
        ops = [mine if mine == theirs else _ANY_POINTWISE for mine, theirs in zip(self.ops, other.ops, strict=False)]
        alike = (self.feeders, self.conditions) == (other.feeders, other.conditions)
        return replace(self, ops=ops) if alike and all(map(_is, self.ops + other.ops, ops + ops)) else None

    def _placements(self, part: "Outline") -> Iterator[tuple[int, ...]]:
        """Each way to place the first few ops of `part` among these, depth first."""
        upstream: list[set[int]] = []
        for feeders in self.feeders:
            upstream.append(set(feeders).union(*(upstream[feeder] for feeder in feeders)))
        stack: list[tuple[int, ...]] = [()]
        while stack:
            yield (places := stack.pop())
            wanted, needed = part.ops[len(places)], {places[feeder] for feeder in part.feeders[len(places)]}
            stack += [
                (*places, place)
                for place, op in reversed(list(enumerate(self.ops)))
                if _is(op, wanted) and place not in places and needed <= upstream[place]
            ]

    def __post_init__(self) -> None:
        if len(self.ops) != len(self.feeders) or any(
            not 0 <= feeder < position for position, feeders in enumerate(self.feeders) for feeder in feeders
        ):
            raise ValueError("outline: expected each op's feeders to be earlier ops")


def _implied_conditions(feature: str) -> Iterator[str]:
    """The minimizer also moves each op to Float and drops axes. Any integer type, and any higher rank, may do."""
    match feature.split(":"):
        case ["typed", op, name] if (dtype := DataType[name]) is not DataType.Float:
            which = _ANY_POINTWISE if _is(op, _ANY_POINTWISE) else op
            yield f"{which} on {'integers' if dtype.kind is Kind.INT else name}"
        case ["dtype", name]:
            yield from _unusual([DataType[name]], "numbers")
        case ["rank", rank]:
            yield from (f"rank {least} or more" for least in range(2, int(rank) + 1))


def _declared_conditions(case: Case) -> Iterator[str]:
    program = case.program
    tensors = [spec for spec in program.inputs if isinstance(spec, TensorInput)]
    holds = {
        "several calls": len(case.calls) > 1,
        "several writes": sum(output.alias is not None for output in program.outputs) > 1,
        "symbolic sizes": any(-1 in spec.shape for spec in tensors),
        "not declared contiguous": any(False in spec.contiguity for spec in tensors),
    }
    yield from (name for name, held in holds.items() if held)
    # The minimizer may put a constant in a tensor's place, so a tensor meets this condition too.
    yield from _unusual(_scalar_dtypes(program), "numbers")


def _untested_conditions(program: Program, present: Iterable[str]) -> Iterator[str]:
    """The minimizer keeps a size of -1 or a constant's dtype as it finds them, and takes a 0-d tensor for the plainest.

    Yet to an op that works on axes, having none is a case of its own.
    """
    yield from (feature for feature in present if feature.startswith("form:"))
    yield from _unusual(_scalar_dtypes(program), "scalars")
    with suppress(FusionError):
        types = verify(program)
        for node in program.nodes:
            operand = types[node.operands[0]] if node.operands else None
            if isinstance(operand, TensorType) and not operand.rank and OPS[node.op].family not in _ELEMENTWISE:
                yield f"{node.op} of a 0-d tensor"


def _scalar_dtypes(program: Program) -> set[DataType]:
    constants = (arg for node in program.nodes for arg in node.args if isinstance(arg, Const))
    return {each.dtype for each in (*constants, *program.inputs) if isinstance(each, Const | ScalarInput)}


def _unusual(dtypes: Iterable[DataType], noun: str) -> Iterator[str]:
    for dtype in dtypes:
        if dtype.is_narrow:
            yield f"narrow {noun}"
        elif dtype in (DataType.ComplexFloat, DataType.ComplexDouble):
            yield f"complex {noun}"


def _is(op: str, wanted: str) -> bool:
    return op == wanted or (wanted == _ANY_POINTWISE and op in OPS and OPS[op].family is Family.POINTWISE)
