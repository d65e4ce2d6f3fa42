"""Looks at what the reference computes, where that is cheap: to fit recipes to it, and to check indices."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from corpus.case import TensorRecipe, Values
from corpus.recipes import make_inputs, storage_size
from fuser.ir import DataType, Kind, Number, Output, Program, TensorType, Type, Value
from fuzz.languages.fusion.shrinking.draft import Draft, used_values
from oracles.eager import plain
from oracles.movement import TooLarge
from oracles.reference import evaluate

# The reference runs in the minimizer's own process, so it gets this many elements in all and no more.
_BUDGET = 2**23
_SPECIAL_SHARE = 0.25


@dataclass(frozen=True)
class Sample:
    """A tensor's elements in brief. `low` and `high` bound the finite ones; `strange` lists the others' values."""

    low: Number
    high: Number
    whole: bool
    strange: tuple[float, ...] = ()

    @staticmethod
    def of(tensor: torch.Tensor) -> "Sample":
        tensor = plain(tensor)
        if not tensor.is_floating_point():
            return Sample(int(tensor.min()), int(tensor.max()), whole=True) if tensor.numel() else Sample(0, 0, True)
        elements = tensor.double()
        finite = elements[elements.isfinite()]
        strange: tuple[float, ...] = ()
        if finite.numel() < elements.numel():
            masks = ((math.nan, elements.isnan()), (math.inf, elements.isposinf()), (-math.inf, elements.isneginf()))
            strange = tuple(number for number, mask in masks if mask.any())
        if not finite.numel():
            only = strange[0] if strange else 0
            return Sample(only, only, whole=False, strange=strange)
        low, high = finite.min().item(), finite.max().item()
        return Sample(low, high, max(-low, high) < 2**53 and torch.equal(finite, finite.round()), strange)

    def landmarks(self) -> list[Number]:
        """The values that a failure most likely hangs on."""
        return [*self.strange, *([0] if self.low < 0 < self.high else []), self.high, self.low]

    def fitted(self, seed: int) -> Values:
        """A recipe for values like these."""
        if not self.low < self.high and (not self.strange or not math.isfinite(self.low)):
            return constant(self.low)
        special = _SPECIAL_SHARE if self.strange else 0.0
        if self.whole:
            return Values(kind="integers", low=int(self.low), high=int(self.high), seed=seed, special=special)
        return Values(kind="uniform", low=self.low, high=self.high, seed=seed, special=special)


def constant(number: Number) -> Values:
    return Values(kind="constant", low=number)


def guessed(dtype: DataType, seed: int) -> Values:
    """A recipe for a tensor that was too costly to look at."""
    if dtype.kind >= Kind.FLOAT:
        return Values(kind="normal", seed=seed)
    return Values(kind="integers", low=0, high=1 if dtype is DataType.Bool else 9, seed=seed)


def sample_values(
    draft: Draft, call: int, types: Mapping[Value, Type], wanted: Iterable[Value] | None = None
) -> dict[Value, Sample]:
    """Samples of the `wanted` tensors (all, by default) in one call. Those past the budget are left out."""
    names = [name for name in (types if wanted is None else wanted) if isinstance(types[name], TensorType)]
    needed = Program(draft.program.inputs, draft.program.nodes, tuple(map(Output, names))).pruned()
    program = _affordable(needed, draft, call, types)
    if not program.outputs:
        return {}
    inputs = make_inputs(tuple(draft.calls[call][spec.value] for spec in program.inputs), "cpu", program)
    try:
        tensors = evaluate(program, inputs)
    except (RuntimeError, IndexError, TooLarge):  # callers take a missing index as "not known to be in range"
        return {}
    return {output.value: Sample.of(tensor) for output, tensor in zip(program.outputs, tensors, strict=True)}


def _affordable(program: Program, draft: Draft, call: int, types: Mapping[Value, Type]) -> Program:
    """The part of `program` that fits the budget, taken from the inputs on."""
    left, used = _BUDGET, used_values(program)
    known: set[Value] = set()

    def afford(names: tuple[Value, ...], storage: int = 0) -> bool:
        nonlocal left
        found = types[names[0]]
        cost = max(storage, math.prod(found.shape) if isinstance(found, TensorType) else 0) * len(names)
        if cost > left:
            return False
        left -= cost
        known.update(names)
        return True

    inputs = []
    for spec in program.inputs:
        recipe = draft.calls[call][spec.value]
        if spec.value in used and afford(
            (spec.value,), storage_size(recipe) if isinstance(recipe, TensorRecipe) else 0
        ):
            inputs.append(spec)
    nodes = tuple(node for node in program.nodes if known.issuperset(node.operands) and afford(node.results))
    return Program(tuple(inputs), nodes, tuple(output for output in program.outputs if output.value in known))
