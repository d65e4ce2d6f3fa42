"""The one pass that brings in an op that the case did not have."""

from collections.abc import Iterator

from fuser.ir import OPS, Family, Node, Value
from fuzz.languages.edits import Edit
from fuzz.languages.fusion.shrinking.draft import Draft
from fuzz.languages.fusion.shrinking.order import PLAIN_OPS
from fuzz.languages.fusion.shrinking.subject import Subject

_WITNESSES = (("abs", "relu"), ("mul", "sub"))  # for one tensor operand, and for two


def swap_arithmetic(subject: Subject) -> Iterator[Edit]:
    """Replaces a pointwise op by `neg` or `add`, if any arithmetic would do.

    Where only arithmetic is left, a signature names its ops; without this, a bug in loading a strided input would be
    one finding for each op. But `neg` or `add` may have a bug of its own with the same symptom, so the failure must
    first survive a swap for a second, unrelated op.
    """
    if any(OPS[node.op].family not in (Family.POINTWISE, Family.CAST, Family.IDENTITY) for node in subject.nodes):
        return
    for node in subject.nodes:
        tensors = tuple(dict.fromkeys(filter(subject.is_tensor, node.operands)))
        if OPS[node.op].family is Family.POINTWISE:
            for operands in dict.fromkeys([*((tensor,) for tensor in tensors), tensors[:2], tensors[-2:]]):
                if operands and node.op != (plain := PLAIN_OPS[len(operands) - 1]):
                    other = next(op for op in _WITNESSES[len(operands) - 1] if op != node.op)
                    witness = Edit(_swap, node.results, other, operands)
                    yield Edit(_swap, node.results, plain, operands, witness=witness)


def _swap(subject: Subject, results: tuple[Value, ...], op: str, operands: tuple[Value, ...]) -> Draft:
    return subject.draft.with_nodes(lambda node: Node(op, operands, results) if node.results == results else node)
