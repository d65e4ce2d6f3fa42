"""What a target with an API of its own needs to know of a program's types."""

from collections.abc import Mapping

from fuser.ir import OPS, Arg, Const, DataType, Node, Type, Value, pointwise_rules
from fuser.ir.verify import const_type


def type_of(operand: Arg, types: Mapping[Value, Type]) -> Type:
    """The type of a value or of a constant."""
    if isinstance(operand, Const):
        return const_type(operand)
    if isinstance(operand, Value):
        return types[operand]
    raise TypeError(f"operand: expected a Value or a Const, got {operand!r}")


def operand_dtype(node: Node, types: Mapping[Value, Type]) -> DataType:
    """The dtype that a pointwise op casts its operands to; for `where`, its branches."""
    if (rule := OPS[node.op].pointwise) is None:
        return types[node.results[0]].dtype
    return pointwise_rules.operand_dtype(rule.typing, [type_of(arg, types) for arg in node.args])
