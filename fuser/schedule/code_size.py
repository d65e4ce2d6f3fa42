"""How much machine code one element takes, and so how many of them a thread can have unrolled.

Compile time grows faster than the code does: 64 unrolled elements of 16 sines each take NVRTC a minute.
"""

import re
from collections.abc import Iterable

from fuser.ir import DataType
from fuser.lower.index import Division
from fuser.lower.scalars import Checked, Compute, Load, Scalar
from fuser.schedule.kinds import power_of_two_below

# In instructions, as are the figures below. This many take NVRTC about a second, and fit the instruction cache.
_BUDGET = 4096
# Rounded from the code for sm_90.
_LONG_CALL = re.compile(r"\b(sin|cos|tan|atan2|pow|fmod|[lt]gamma|erfc?inv|philox)f?[(<]"), 100
_SHORT_CALL = re.compile(r"\b(a(sin|cos|tan)h?|(sin|cos|tan)h|erf|exp|log|sqrt|hypot|nextafter|complex_)\w*\(| / "), 25
_INTEGER_LOOP = re.compile(r"\bint_(div|mod|pow|gcd)\("), 50
_INDEX_CHECK, _LOAD, _DIVISION_BY_SYMBOL = 50, 4, 20  # the last as with 64-bit indices, which have no reciprocal


def most_unrolled(scalars: Iterable[Scalar]) -> int:
    """A power of two, for elements that each need those scalars."""
    return power_of_two_below(max(1, _BUDGET // max(1, sum(map(_instructions, scalars)))))


def _instructions(scalar: Scalar) -> int:
    match scalar:
        case Compute():
            calls = sum(
                size * len(call.findall(scalar.code)) for call, size in (_LONG_CALL, _SHORT_CALL, _INTEGER_LOOP)
            )
            return 1 + calls * (3 if scalar.dtype.real is DataType.Double else 1)
        case Checked():
            return _INDEX_CHECK
        case Load():
            divisions = [atom for atom in set(scalar.offset.atoms) if isinstance(atom, Division)]
            address = sum(2 if each.divisor.is_constant else _DIVISION_BY_SYMBOL for each in divisions)
            return _LOAD + len(scalar.predicate.bounds) + address
    return 0
