"""Pointwise ops as torch source. Operands are cast first, so torch's own promotion never has a say."""

from collections.abc import Sequence
from typing import Any

from corpus.export.expressions import Expression, call, infix, literal
from fuser.ir import OPS, DataType, Kind, Type
from fuser.ir.pointwise_rules import operand_dtype, promoted_dtype, result_dtype

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "logical_and": "&", "logical_or": "|",
    "bitwise_left_shift": "<<", "bitwise_right_shift": ">>",
}  # fmt: skip
_PREFIXES = {"neg": "-", "bitwise_not": "~", "logical_not": "~"}
_FUNCTIONS = {
    "mod": "torch.fmod", "silu": "torch.nn.functional.silu",
    "logical_right_shift": "logical_right_shift", "erfcinv": "erfcinv", "erfinv": "erfinv",
}  # fmt: skip
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
# The other ops take bools as the integers 0 and 1.
_ON_BOOLS = _COMPARISONS | {
    "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "logical_and", "logical_or", "logical_not",
    "maximum", "minimum",
}  # fmt: skip
_DIVISIONS = frozenset({"div", "mod", "fmod", "remainder"})
# On narrower integers, torch's own differ at the ends of the range.
_IN_32_BITS = _DIVISIONS | {"gcd", "pow", "bitwise_left_shift", "bitwise_right_shift", "logical_right_shift"}
_SMALL = 2**31


def pointwise(op: str, operands: Sequence[Expression], types: Sequence[Type], result: DataType) -> Expression:
    rule = OPS[op].pointwise
    if rule is None:
        return _where(operands, promoted_dtype(types[1:]))
    dtype = operand_dtype(rule.typing, types)
    operands = [operand.to(dtype).computable() for operand in operands]
    dtype = operands[0].dtype
    if dtype is DataType.Bool and op not in _ON_BOOLS:
        dtype = DataType.Int
        operands = [operand.to(dtype) for operand in operands]
    if dtype.kind is Kind.INT and dtype.itemsize < 4 and op in _IN_32_BITS:
        mask, dtype = literal(256**dtype.itemsize - 1, DataType.Int32), DataType.Int32
        operands = [operand.to(dtype) for operand in operands]
        if op == "logical_right_shift":
            operands[0] = infix(operands[0].tensor(), "&", mask, dtype)
    if not any(operand.is_tensor for operand in operands):
        operands[0] = operands[0].tensor()
    return applied(op, operands, dtype, result_dtype(rule.typing, dtype)).to(result)


def on_host(op: str, operands: Sequence[Expression], calls: Sequence[Sequence[Any]]) -> Expression | None:
    """Arithmetic on sizes, in plain Python, where that means the same. `calls` has the operands' values in each."""
    if not calls or any(operand.dtype is not DataType.Int for operand in operands):
        return None
    if any(value is None or abs(value) >= _SMALL for values in calls for value in values):
        return None
    if op in _DIVISIONS and all(dividend >= 0 and divisor > 0 for dividend, divisor in calls):
        return infix(operands[0], "//" if op == "div" else "%", operands[1], DataType.Int)
    if op in ("add", "sub", "mul"):
        return infix(operands[0], _OPERATORS[op], operands[1], DataType.Int)
    return Expression(f"-{operands[0]}", DataType.Int, is_tensor=False, compound=True) if op == "neg" else None


def _where(operands: Sequence[Expression], dtype: DataType) -> Expression:
    chosen, other = (operand.to(dtype).computable() for operand in operands[1:])
    chosen = chosen if other.is_tensor else chosen.tensor()
    return call("torch.where", operands[0].tensor(), chosen, other, dtype=chosen.dtype).to(dtype)


def applied(op: str, operands: Sequence[Expression], dtype: DataType, result: DataType) -> Expression:
    first = operands[0]
    tensors = [operand.tensor() for operand in operands]
    if dtype.kind is Kind.INT and op in _DIVISIONS:
        return _integer_division(op, tensors[0], operands[1])
    if op in _OPERATORS:
        # `2.0 / x` is a reciprocal and a product in torch, which rounds twice.
        return infix(tensors[0] if _OPERATORS[op] == "/" else first, _OPERATORS[op], operands[1], result)
    if op in _PREFIXES:
        return Expression(f"{_PREFIXES[op]}{first}", dtype, compound=True)
    if op == "pow" and operands[1].value in (2, 3, 4):  # other numbers take shortcuts, such as sqrt for 0.5
        return infix(first, "**", operands[1], dtype)
    if op == "addcmul":
        return infix(first, "+", infix(operands[1], "*", infix(tensors[2], "*", operands[3], dtype), dtype), dtype)
    if op == "threshold":
        kept = tensors[0]
        return call("torch.where", infix(kept, "<=", operands[1], DataType.Bool), operands[2], kept, dtype=dtype)
    if op == "clamp" and all(bound.value is not None and bound.value == bound.value for bound in operands[1:]):
        return call("torch.clamp", tensors[0], *operands[1:], dtype=dtype)
    if op == "clamp":
        return call("torch.minimum", call("torch.maximum", *tensors[:2], dtype=dtype), tensors[2], dtype=dtype)
    if op == "imag" and dtype.kind is not Kind.COMPLEX:
        return call("torch.zeros_like", tensors[0], dtype=dtype)
    if op == "silu" and dtype.kind is Kind.COMPLEX:
        return infix(tensors[0], "*", call("torch.sigmoid", tensors[0], dtype=dtype), dtype)
    if op == "frac" and dtype.kind is Kind.INT:
        return infix(first, "*", literal(0, dtype), dtype)
    return call(_FUNCTIONS.get(op, f"torch.{op}"), *tensors, dtype=result)


def _integer_division(op: str, dividend: Expression, divisor: Expression) -> Expression:
    dtype, safe = dividend.dtype, divisor.value not in (None, 0, -1)
    if op == "div" and safe:
        return call("torch.div", dividend, divisor, 'rounding_mode="trunc"', dtype=dtype)
    if op == "div":
        return call("int_div", dividend, divisor.tensor(), dtype=dtype)
    divisor = divisor if safe else call("safe_divisor", divisor.tensor(), dtype=dtype)
    return call(_FUNCTIONS.get(op, f"torch.{op}"), dividend, divisor, dtype=dtype)
