"""Small edits that each take one trait from a torch case. Which of them end a failure says what its bug needs."""

from collections.abc import Iterator
from dataclasses import replace

from corpus.case import ScalarRecipe
from corpus.pytorch.case import Node, Ref, TorchCase
from corpus.pytorch.operators import OPERATORS
from fuser.ir import DataType, Kind
from fuzz.languages.edits import Edit, swap_name
from fuzz.languages.pytorch.features import is_plain
from fuzz.languages.pytorch.shrinking import graph, tensors
from fuzz.languages.pytorch.shrinking.subject import Subject

KIN = {name: op.family for name, op in OPERATORS.items() if op.family in ("pointwise", "write")}
GLUE = {"pointwise", "write", "to", "type_as"}
# For an op with one tensor, and with two.
_OTHERS = {
    "pointwise": (("neg", "abs", "sin"), ("add", "mul", "sub")),
    "write": (("zero_", "neg_", "square_"), ("copy_", "add_", "mul_")),
}
_DTYPE_TRAITS = {Kind.BOOL: "bools", Kind.INT: "integers", Kind.COMPLEX: "complex numbers"}


def remedies(subject: Subject) -> dict[str, list[Edit]]:
    found = {f"no {trait}": [edit] for trait, edit in _traits(subject)}
    for node in subject.nodes:
        if node.op in KIN and node.operands:
            others = _OTHERS[KIN[node.op]][len(_operands(node)) == 2]
            found[swap_name(node.op)] = [Edit(_swapped, node.op, op) for op in others if op != node.op][:2]
    return found


def _traits(subject: Subject) -> Iterator[tuple[str, Edit]]:
    case = subject.case
    if len(case.calls) > 1:
        yield "second call", Edit(graph.without, "calls", 0, len(case.calls) - 1)
    for at, (key, value) in enumerate(case.settings):
        yield f"{key}={value}", Edit(graph.without, "settings", at, at + 1)
    if wanting := tuple(at for at, spec in enumerate(case.program.inputs) if spec.requires_grad):
        yield "gradients", Edit(graph.without_gradients, wanting)
    for node in subject.nodes:
        for name, arg in node.keywords:
            if name != "device":
                yield f"{node.op} with {name}{f'={arg}' * isinstance(arg, str)}", Edit(_unnamed, node.op, name)
    for at, recipe in enumerate(case.calls[-1]):
        if not isinstance(recipe, tensors.Own):
            yield "scalar inputs" if isinstance(recipe, ScalarRecipe) else "aliased inputs", Edit(tensors.unshared, at)
            continue
        if not is_plain(recipe):
            yield "odd layouts", Edit(tensors.changed, None, tensors.contiguous)
        if recipe.dtype is not DataType.Float:
            trait = _DTYPE_TRAITS.get(recipe.dtype.kind, "doubles" if recipe.dtype.itemsize == 8 else "narrow floats")
            yield trait, Edit(tensors.retyped, recipe.dtype, DataType.Float)


def _operands(node: Node) -> tuple[Ref, ...]:
    """The first, and the second if it is the next argument."""
    return tuple(node.operands[: 2 if node.args[1:] and isinstance(node.args[1], Ref) else 1])


def _swapped(subject: Subject, old: str, new: str) -> TorchCase:
    nodes = (
        replace(node, op=new, args=_operands(node), keywords=()) if node.op == old else node for node in subject.nodes
    )
    return subject.with_program(nodes=tuple(nodes))


def _unnamed(subject: Subject, op: str, name: str) -> TorchCase:
    def change(node: Node) -> Node:
        return replace(node, keywords=tuple(each for each in node.keywords if (node.op, each[0]) != (op, name)))

    return subject.with_program(nodes=tuple(map(change, subject.nodes)))
