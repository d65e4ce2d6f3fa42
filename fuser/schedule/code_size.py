"""How much machine code one element takes, and so how many of them a thread can have unrolled.

Compile time grows faster than the code does: 64 unrolled elements of 16 sines each take NVRTC a minute.
"""

from collections.abc import Iterable

from fuser.ir import DataType
from fuser.ir.spec import SHORT_CALL
from fuser.lower.index import Division
from fuser.lower.opcodes import cost_of
from fuser.lower.scalars import Checked, Compute, Load, Scalar
from fuser.schedule.kinds import power_of_two_below

# In instructions, as are the figures below. This many take NVRTC about a second, and fit the instruction cache.
_BUDGET = 4096
# Rounded from the code for sm_90.
_INDEX_CHECK, _LOAD, _DIVISION_BY_SYMBOL = 50, 4, 20  # the last as with 64-bit indices, which have no reciprocal


def most_unrolled(scalars: Iterable[Scalar]) -> int:
    """A power of two, for elements that each need those scalars."""
    return power_of_two_below(max(1, _BUDGET // max(1, sum(map(_instructions, scalars)))))


def _instructions(scalar: Scalar) -> int:
    match scalar:
        case Compute():
            cost = cost_of(scalar.op)
            # A complex function is not inlined.
            calls = (cost.ints, cost.ints, cost.floats, min(cost.floats, SHORT_CALL.floats))[scalar.given.kind]
            return 1 + calls * (3 if scalar.dtype.real is DataType.Double else 1)
        case Checked():
            return _INDEX_CHECK
        case Load():
            divisions = [atom for atom in set(scalar.offset.atoms) if isinstance(atom, Division)]
            address = sum(2 if each.divisor.is_constant else _DIVISION_BY_SYMBOL for each in divisions)
            return _LOAD + len(scalar.predicate.bounds) + address
    return 0
