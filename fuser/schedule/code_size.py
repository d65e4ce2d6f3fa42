"""How much machine code one element takes, and so how many of them a thread can have unrolled."""

from collections.abc import Iterable

from fuser import tuning
from fuser.ir import DataType
from fuser.ir.spec import SHORT_CALL
from fuser.lower.index import Division
from fuser.lower.opcodes import cost_of
from fuser.lower.scalars import Checked, Compute, Load, Scalar
from fuser.schedule.kinds import power_of_two_below


def most_unrolled(scalars: Iterable[Scalar]) -> int:
    """A power of two, for elements that each need those scalars."""
    return power_of_two_below(max(1, tuning.CODE_BUDGET // max(1, sum(map(instructions_of, scalars)))))


def instructions_of(scalar: Scalar) -> int:
    """A call of a complex function counts for far more than its code, as many in a row run slowly."""
    match scalar:
        case Compute():
            cost = cost_of(scalar.op)
            is_call = cost.transcendental or scalar.op in ("sqrt", "rsqrt")
            as_complex = tuning.CODE_BUDGET // tuning.COMPLEX_CALLS if is_call else min(cost.floats, SHORT_CALL.floats)
            calls = (cost.ints, cost.ints, cost.floats, as_complex)[scalar.given.kind]
            return 1 + calls * (tuning.DOUBLE_FACTOR if scalar.dtype.real is DataType.Double else 1)
        case Checked():
            return tuning.INDEX_CHECK
        case Load():
            divisions = [atom for atom in set(scalar.offset.atoms) if isinstance(atom, Division)]
            address = sum(
                tuning.DIVISION_BY_CONSTANT if each.divisor.is_constant else tuning.DIVISION_BY_SYMBOL
                for each in divisions
            )
            return tuning.LOAD + len(scalar.predicate.bounds) + address
    return 0  # a constant, an argument, or a value that is already in a register
