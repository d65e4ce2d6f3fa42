"""What a campaign or a target allows a case to hold."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property, lru_cache

from corpus.case import Case, Recipe
from fuser import FusionError
from fuser.ir import (
    DTYPES,
    OPS,
    Axis,
    DataType,
    Family,
    Input,
    Kind,
    Node,
    Op,
    ScalarType,
    Takes,
    TensorType,
    Type,
    Value,
    verify,
)
from fuser.ir.dtypes import FLOAT8_DTYPES, INDEX_DTYPES, widen
from fuzz.languages.fusion.features import optional
from fuzz.languages.fusion.features.inputs import types_in_calls

VARIANCES = ("var", "var_mean", "welford")
_ATTENTION = ("sdpfa_fwd", "sdpfa_bwd")
_REAL_ONLY = ("max", "min", "cummax", "cummin", "scatter_max", "scatter_min", "iota", *_ATTENTION)
_DTYPE_NAMES = {name.lower(): dtype for dtype in DTYPES for name in (dtype.name, dtype.value)}


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds that every generated or mutated case keeps. Raises ValueError for bounds that no case can keep."""

    ops: Collection[str] = frozenset(OPS)
    # Of every input and every tensor, intermediate ones too. Names such as "Half" or "float16" also serve.
    dtypes: Collection[DataType] = frozenset(DTYPES)
    min_ops: int = 1
    max_ops: int = 100
    max_elements: int = 2**18  # in any one tensor
    options: bool = True  # whether a case may force the fuser's Options
    huge: bool = False  # whether an input's strides or offset may pass 2**31, which takes up to 4 GiB of address space
    # Why a target does not support an op as typed, or None. Asked as declared and for each call. Must pickle.
    refuses: Callable[[Node, Mapping[Value, Type]], str | None] | None = None
    # Which of the optional features of inputs and outputs a case may have, such as "input:permuted".
    features: Collection[str] = frozenset(optional.OPTIONAL)
    timed: bool = False  # whether cases are timed ones: large, with one call, and with no forced schedule

    def __post_init__(self) -> None:
        object.__setattr__(self, "ops", frozenset(map(_op_name, _items("ops", self.ops))))
        object.__setattr__(self, "dtypes", frozenset(map(_dtype, _items("dtypes", self.dtypes))))
        object.__setattr__(self, "features", _features(self.features))
        for name in ("min_ops", "max_ops", "max_elements"):
            if type(number := getattr(self, name)) is not int or number < 1:
                raise ValueError(f"{name}: expected a positive integer, got {number!r}")
        if self.max_ops < self.min_ops:
            raise ValueError(f"max_ops: expected at least min_ops, {self.min_ops}, got {self.max_ops}")
        for name in ("options", "huge", "timed"):
            if not isinstance(flag := getattr(self, name), bool):
                raise ValueError(f"{name}: expected True or False, got {flag!r}")
        if not self.usable:
            raise ValueError(
                f"no program can be built from the ops {', '.join(sorted(self.ops))} when every tensor is of dtype "
                f"{' or '.join(dtype.name for dtype in DTYPES if dtype in self.dtypes)}. Comparisons and `where` need "
                "Bool, gathers need Int or Int32, 16-bit arithmetic gives Float, and `size` gives no tensor"
            )

    @cached_property
    def usable(self) -> dict[str, tuple[DataType, ...]]:
        """The ops that can give a tensor within these limits, each with the dtypes that its operand may have."""
        return _usable(frozenset(self.ops), frozenset(self.dtypes))

    def takes(self, spec: Input, recipes: Iterable[Recipe]) -> bool:
        """Whether an input with these recipes, one for each call, keeps within `features`."""
        return len(self.features) == len(optional.OPTIONAL) or optional.of_input(spec, recipes).issubset(self.features)

    def excludes(self, case: Case) -> str | None:
        """Something that a valid case holds and these limits leave out, in words. Sizes and options do not count."""
        program = case.program
        if ops := {node.op for node in program.nodes}.difference(self.ops):
            return min(ops)
        if len(self.features) < len(optional.OPTIONAL) and (found := optional.of_case(case).difference(self.features)):
            return optional.OPTIONAL[min(found)]
        if len(self.dtypes) == len(DTYPES) and self.refuses is None:
            return None
        declared = verify(program)
        typed = [*program.inputs, *(each for each in declared.values() if isinstance(each, TensorType))]
        if dtypes := {each.dtype.name for each in typed if each.dtype not in self.dtypes}:
            return min(dtypes)
        if self.refuses is None:
            return None
        reasons = (self.refuses(node, types) for types in (declared, *types_in_calls(case)) for node in program.nodes)
        return next(filter(None, reasons), None)


@lru_cache(maxsize=16)  # typing every op in every dtype takes as long as generating several cases
def _usable(ops: frozenset[str], allowed: frozenset[DataType]) -> dict[str, tuple[DataType, ...]]:
    dtypes = [dtype for dtype in DTYPES if dtype in allowed]
    found = {
        name: tuple(dtype for dtype in dtypes if _applies(op, dtype, dtypes)) for name, op in OPS.items() if name in ops
    }
    return {name: operands for name, operands in found.items() if operands}


def _items(name: str, items: object) -> list[object]:
    listed = list(items) if isinstance(items, Iterable) and not isinstance(items, str) else []
    if not listed:
        raise ValueError(f"{name}: expected a collection of at least one, got {items!r}")
    return listed


def _features(names: object) -> frozenset[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else None
    if listed is None or not all(isinstance(name, str) and name in optional.OPTIONAL for name in listed):
        raise ValueError(f"features: expected a collection of any of {', '.join(optional.OPTIONAL)}, got {names!r}")
    return frozenset(listed)


def _op_name(name: object) -> str:
    if isinstance(name, str) and name in OPS:
        return name
    close = get_close_matches(str(name), OPS, n=1)
    raise ValueError(
        f"ops: expected the name of an op, got {name!r}{f' (did you mean {close[0]!r}?)' if close else ''}"
    )


def _dtype(name: object) -> DataType:
    dtype = _DTYPE_NAMES.get(name.lower()) if isinstance(name, str) else name
    if isinstance(dtype, DataType) and dtype in DTYPES:
        return dtype
    raise ValueError(f"dtypes: expected one of {', '.join(each.name for each in DTYPES)}, got {name!r}")


def _applies(op: Op, dtype: DataType, allowed: list[DataType]) -> bool:
    if op.name == "where":
        return DataType.Bool in allowed
    if op.family is Family.POINTWISE:
        tensor = TensorType(dtype, (Axis(2),))
        try:
            result = op.infer(*(ScalarType(dtype) if param.takes is Takes.SCALAR else tensor for param in op.params))
        except FusionError:
            return False
        return isinstance(result, TensorType) and result.dtype in allowed
    if dtype.kind is Kind.COMPLEX and (op.name in _REAL_ONLY or op.family is Family.SORT):
        return False
    if op.indexing:
        return any(each in INDEX_DTYPES for each in allowed)
    if op.name in VARIANCES:
        return dtype.kind >= Kind.FLOAT and dtype.real in allowed and (op.name != "welford" or DataType.Int in allowed)
    if op.family is Family.RANDOM:
        return dtype.kind is Kind.FLOAT
    if op.family is Family.MATMUL:
        others = {DataType.Int, widen(dtype)} if op.name in _ATTENTION else set()
        return dtype.kind >= Kind.FLOAT and dtype not in FLOAT8_DTYPES and others.issubset(allowed)
    if op.family is Family.SORT or (op.name in ("cumsum", "cumprod") and dtype.kind < Kind.FLOAT):
        return DataType.Int in allowed
    return op.family is not Family.SIZE and (op.name, dtype) != ("iota", DataType.Bool)
