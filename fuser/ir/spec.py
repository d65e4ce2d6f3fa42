"""What a row of the op table is made of."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from fuser.ir.axes import Relation
from fuser.ir.dtypes import DataType, Kind, Number
from fuser.ir.program import Arg
from fuser.ir.types import Type


class Takes(Enum):
    """What a parameter accepts; the value is how an error message says it."""

    OPERAND = "a tensor or a scalar"  # Value or Const
    TENSOR = "a tensor"  # Value
    TENSORS = "a list of tensors"
    SCALAR = "a scalar"  # Value or Const
    SETTING = "a scalar that the host can compute"  # Value or Const
    EXTENT = "an integer or an integer scalar"  # int or Value; the host must know it before it launches
    EXTENTS = "a list of integers or integer scalars"
    INT = "an integer"
    INTS = "a list of integers"
    BOOL = "a bool"
    BOOLS = "a list of bools"
    DTYPE = "a DataType"

    __hash__ = object.__hash__  # Enum's own runs in Python, and these are looked up all the time

    @property
    def on_host(self) -> bool:
        """Whether a plan depends on the argument's value."""
        return self in (Takes.SETTING, Takes.EXTENT, Takes.EXTENTS)

    @property
    def item(self) -> "Takes | None":
        """What each entry is, if this is a list."""
        return _ITEMS.get(self)


_ITEMS = {Takes.TENSORS: Takes.TENSOR, Takes.EXTENTS: Takes.EXTENT, Takes.INTS: Takes.INT, Takes.BOOLS: Takes.BOOL}


class Family(Enum):
    _value_: str
    moves: bool  # whether its ops only move elements, and compute none

    POINTWISE = "pointwise", False
    CAST = "cast", True
    IDENTITY = "identity", True
    BROADCAST = "broadcast", True
    RESHAPE = "reshape", True
    PERMUTE = "permute", True
    SLICE = "slice", True
    PAD = "pad", True
    CAT = "cat", True
    MASK = "mask", True
    REDUCTION = "reduction", False
    SCAN = "scan", False
    GATHER = "gather", True
    EMBEDDING = "embedding", True
    SCATTER = "scatter", False
    FACTORY = "factory", False
    RANDOM = "random", False
    MATMUL = "matmul", False
    SORT = "sort", True
    SIZE = "size", False

    def __new__(cls, name: str, moves: bool) -> "Family":
        family = object.__new__(cls)
        family._value_, family.moves = name, moves
        return family


class Counts(Enum):
    """What an integer or a list has to do with axes, and so how it changes when one is removed."""

    NOTHING = "nothing"
    OPERAND_AXES = "it numbers axes of the first operand"
    RESULT_AXES = "it numbers axes of the result"
    EACH_AXIS = "an entry for each axis of the result"
    EACH_END = "two entries for each axis of the result, from the last one back"
    ORDER = "a rank for each axis of the result"


@dataclass(frozen=True)
class Param:
    name: str
    takes: Takes
    required: bool = True
    default: Arg = None  # a parameter that defaults to None also accepts it
    counts: Counts | None = None


class Typing(Enum):
    """How a pointwise op gets its result's dtype from its operands' promoted one."""

    ARITHMETIC = "narrow floats give Float"
    FLOATING = "narrow floats, integers and bools give Float"
    KEEP = "the promoted dtype"
    KEEP_FLOATING = "the promoted dtype; integers and bools give Float"
    REAL = "the promoted dtype, or that of its parts"
    COMPLEX = "the complex dtype that holds both"
    FIRST = "the first operand's dtype"
    PREDICATE = "Bool"
    LOGICAL = "Bool, from operands cast to Bool"


class Cost(NamedTuple):
    """The instructions that an op takes beyond one, rounded from the code for sm_90."""

    floats: int = 0
    ints: int = 0
    transcendental: bool = False  # on floats


DIVISION, INTEGER_LOOP = Cost(25, 50), Cost(ints=50)
SHORT_CALL, LONG_CALL = Cost(25, transcendental=True), Cost(100, transcendental=True)


@dataclass(frozen=True)
class Pointwise:
    """An opcode's row. `codegen/expressions.py` spells it for each of its `kinds`."""

    typing: Typing
    kinds: frozenset[Kind]  # of the operands that it computes on. Bools that are not listed go as the integers 0 and 1.
    host: Callable[..., Number] | None = None  # the same in Python, for scalars that end up in a shape
    cost: Cost = Cost()  # noqa: RUF009
    identity: Callable[[DataType], Number] | None = None  # if reductions and scans may combine by it


@dataclass(frozen=True)
class Op:
    name: str
    family: Family
    params: tuple[Param, ...]
    # Takes the arguments in order, with each Value and Const replaced by its type; raises FusionError.
    infer: Callable[..., Type | tuple[Type, ...]]
    results: int = 1
    pointwise: Pointwise | None = None
    indexing: tuple[str, str] | None = None  # the parameters that take a table, and positions along its axis `dim`
    relate: Callable[..., Iterable[Relation]] | None = None  # see `axis_rules`; every op in OPS has one
    # The parameter whose axes each result after the first has. Without these, each has the leading axes of the first.
    further_like: tuple[str, ...] = ()

    def indexed(self, args: Sequence[Any]) -> tuple[Any, Any, int] | None:
        """(table, index, axis) among a call's arguments, if the op takes positions from a tensor."""
        if self.indexing is None:
            return None
        named = {param.name: arg for param, arg in zip(self.params, args, strict=True)}
        return named[self.indexing[0]], named[self.indexing[1]], named.get("dim", 0)
