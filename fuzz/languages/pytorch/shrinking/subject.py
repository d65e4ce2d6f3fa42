"""A torch case as the passes read it, and what makes one simpler than another."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

from corpus.case import SameAs, TensorRecipe
from corpus.pytorch.case import Arg, Listed, Node, Recipe, Ref, TorchCase, ViewOf, renumbered
from corpus.pytorch.operators import writes
from fuser import FusionError
from fuser.ir import DataType
from fuzz.languages.pytorch.evaluation import evaluate
from fuzz.languages.pytorch.features import is_plain

_VALUE_KINDS = ("constant", "arange", "integers", "uniform", "normal")
_USUAL_DTYPES = (DataType.Float, DataType.Int)


@dataclass(frozen=True)
class Subject:
    case: TorchCase
    values: list[dict[Ref, Any]]  # in each call, as they were first defined

    @classmethod
    def of(cls, case: TorchCase) -> "Subject":
        return cls(case, evaluate(case))

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.case.program.nodes

    def with_program(self, **changes: Any) -> TorchCase:
        return replace(self.case, program=replace(self.case.program, **changes))

    def key(self) -> tuple[float, ...]:
        case, program = self.case, self.case.program
        recipes = [recipe for call in case.calls for recipe in call]
        tensors = [each for each in recipes if isinstance(each, TensorRecipe | Listed)]
        shapes = [each.shape for each in recipes if isinstance(each, TensorRecipe | Listed | ViewOf)]
        weights: list[float] = []
        for node in program.nodes:
            node.mapped(lambda arg: weights.append(_weight(arg)))
        return (
            len(program.nodes),
            len(case.calls),
            len(case.settings),
            len(program.outputs),
            sum(spec.requires_grad for spec in program.inputs) + sum(node.no_grad for node in program.nodes),
            len(program.inputs),
            len(recipes) - len(tensors),
            sum(prod(max(size, 1) for size in shape) for shape in shapes),
            sum(map(len, shapes)),
            sum(each.dtype not in _USUAL_DTYPES for each in tensors),
            sum(not is_plain(each) for each in tensors),
            sum(weights),
            sum(map(_fill_weight, tensors)),
        )


def pruned(case: TorchCase) -> TorchCase:
    """Without the ops and the inputs that nothing needs."""
    program, nodes = case.program, []
    needed = set(program.outputs)
    for node in reversed(program.nodes):
        if writes(node) or needed.intersection(node.defined):
            nodes.append(node)
            needed.update(node.operands)
    kept = {at for at, spec in enumerate(program.inputs) if spec.name in needed}
    kept |= {each.position for call in case.calls for at in kept if isinstance(each := call[at], SameAs | ViewOf)}
    places = {old: new for new, old in enumerate(sorted(kept))}

    def moved(recipe: Recipe) -> Recipe:
        return replace(recipe, position=places[recipe.position]) if isinstance(recipe, SameAs | ViewOf) else recipe

    program = replace(program, inputs=tuple(program.inputs[at] for at in places), nodes=tuple(reversed(nodes)))
    try:
        calls = tuple(tuple(moved(call[at]) for at in places) for call in case.calls)
        return replace(case, program=renumbered(program), calls=calls)
    except KeyError:
        raise FusionError("a value is used that is no longer defined") from None


def _weight(arg: Arg) -> float:
    if isinstance(arg, bool) or not isinstance(arg, int | float):
        return 1
    return 1 + min(abs(arg), 2**31) if isinstance(arg, int) else 2 + (arg not in (1.0, 2.0))


def _fill_weight(recipe: TensorRecipe | Listed) -> int:
    if isinstance(recipe, Listed):
        return 2 * len(_VALUE_KINDS)
    return _VALUE_KINDS.index(recipe.values.kind) + len(_VALUE_KINDS) * bool(recipe.values.special)
