"""What a pointwise primitive or a scalar computes: a pointwise op of the op table, or one of the compiler's own."""

from enum import StrEnum, auto

from fuser.ir import OPS, DataType, Kind, Number
from fuser.ir.dtypes import convert, working_dtype
from fuser.ir.spec import LONG_CALL, Cost, Pointwise


class Own(StrEnum):
    CAST = auto()
    SELECT = auto()  # (condition, chosen, other)
    ROUNDED_PRODUCT = auto()  # of floats; it is never fused into an addition
    INDEX = auto()  # an index expression as a number
    RANDOM_LOW = auto()  # (seed, stream, offset, position): 64 bits of a Philox block
    RANDOM_HIGH = auto()
    RANDOM_WORD = auto()  # (seed, stream, offset, position, word): 32 bits of that block, above 32 zeros
    UNIT_INTERVAL = auto()  # random bits as a float from 0 to just below 1
    RANK = auto()  # a Float as an Int32 that sorts as it does, with every NaN last
    OF_RANK = auto()
    LANE = auto()  # (vector, lane)
    SPLAT = auto()  # a vector with its operand in every lane
    SHIFTED = auto()  # (by, pieces...): the pieces laid end to end, starting `by` elements into the first
    UNWANTED = auto()  # stands in under a predicate that is known never to hold, which the emulator checks


def row_of(op: str) -> Pointwise:
    row = OPS[op].pointwise
    assert row is not None, f"{op} is no pointwise op"
    return row


def identity_of(op: str, dtype: DataType) -> Number:
    identity = row_of(op).identity
    assert identity is not None, f"{op} cannot combine"
    return convert(identity(dtype), dtype)


def dtype_within(op: str, dtype: DataType) -> DataType:
    """The dtype in which a kernel carries out `op` on operands of `dtype`."""
    return dtype if dtype is DataType.Bool and Kind.BOOL in row_of(op).kinds else working_dtype(dtype)


def cost_of(op: str) -> Cost:
    if not isinstance(op, Own):
        return row_of(op).cost
    if op is Own.RANDOM_WORD:
        return Cost(ints=LONG_CALL.floats // 4)
    return Cost(ints=LONG_CALL.floats) if op in (Own.RANDOM_LOW, Own.RANDOM_HIGH) else Cost()
