"""Whole torch cases: new ones, and mutants of old ones."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

from corpus.case import TensorRecipe
from corpus.pytorch.case import Call, Node, Ref, TorchCase
from corpus.pytorch.inputs import make_inputs
from corpus.pytorch.source import as_function
from corpus.pytorch.validity import check_case
from fuzz.languages.dice import Dice
from fuzz.languages.pytorch.evaluation import evaluate
from fuzz.languages.pytorch.grammar.builder import Reject, Term
from fuzz.languages.pytorch.grammar.draws import Draws
from fuzz.languages.pytorch.grammar.productions import Productions
from fuzz.languages.pytorch.limits import TorchLimits
from fuzz.steering import Steering
from oracles.sampled import with_gradients

_STARTS, _MISSES = 200, 40  # for one case; and of productions, for one start
_MOST_SIZES = 2  # the calls of a case before any is repeated
_CALLS_BEFORE_A_REPLAY = 3  # of a CUDA graph: one to compile, one to warm up and one to record


def generate(rng: Random, limits: TorchLimits | None = None, steering: Steering | None = None) -> TorchCase:
    """A case that eager runs. Raises ValueError if the limits leave none."""
    limits, dice = limits or TorchLimits(), Dice(rng.getrandbits(64))
    # Drawn apart, so that Hypothesis shrinks toward few ops.
    wanted = min(rng.randint(limits.min_ops, limits.max_ops) for _ in range(2))
    for _ in range(_STARTS):
        draws = Draws(dice, limits, 1 if limits.timed else dice.weighted({1: 8, _MOST_SIZES: 2}))
        _grow(draws, Productions(draws, steering).step, wanted)
        if case := _finished(draws, []):
            return case
    raise ValueError("found no torch program within the limits: allow more ops, dtypes or elements")


def mutate(rng: Random, seed: TorchCase, limits: TorchLimits, steering: Steering | None = None) -> TorchCase | None:
    """`seed` with a few steps put in, whose results later ops may read. Ops that no longer fit are left out."""
    dice = Dice(rng.getrandbits(64))
    draws = Draws(dice, limits, len(seed.calls))
    draws.tame, step = False, Productions(draws, steering).step
    terms: dict[Ref, Term] = {}

    def take_inputs() -> None:
        for spec, *recipes in zip(seed.program.inputs, *seed.calls, strict=True):
            terms[spec.name] = draws.input(recipes, spec.requires_grad and limits.gradients)

    def renamed(arg: Any) -> Any:
        if isinstance(arg, Ref) and arg not in terms:
            raise Reject
        return terms[arg].ref if isinstance(arg, Ref) else arg

    def take(node: Node) -> None:
        terms.update(zip(node.defined, draws.add(node.mapped(renamed)), strict=False))

    if not draws.attempt(take_inputs):
        return None
    place = dice.randint(0, len(seed.program.nodes))
    for position, node in enumerate([*seed.program.nodes, None]):
        if position == place:
            _grow(draws, step, len(draws.nodes) + dice.randint(1, 3))
            if node and node.operands and node.operands[0] in terms and draws.tensors and dice.chance(0.7):
                terms[node.operands[0]] = draws.tensors[-1]
        if node and not draws.attempt(partial(take, node)):
            for ref in node.defined:
                terms.pop(ref, None)
    return _finished(draws, [terms[ref] for ref in seed.program.outputs if ref in terms])


def _grow(draws: Draws, step: Callable[[], None], ops: int) -> None:
    misses = 0
    while len(draws.nodes) < min(ops, draws.limits.max_ops) and misses < _MISSES:
        before = len(draws.nodes)
        draws.attempt(step)
        misses += len(draws.nodes) == before


def _is_recorded(case: TorchCase) -> bool:
    return not {("mode", "reduce-overhead"), ("cuda_graphs", True)}.isdisjoint(case.settings)


def _reseeded(call: Call, turn: int) -> Call:
    return tuple(
        replace(each, values=replace(each.values, seed=each.values.seed ^ turn))
        if isinstance(each, TensorRecipe)
        else each
        for each in call
    )


def _finished(draws: Draws, outputs: list[Term]) -> TorchCase | None:
    """It returns what no op reads; and often something else too, which may be an input, a view or a repeat."""
    dice, limits = draws.dice, draws.limits
    if len(draws.nodes) < limits.min_ops or not draws.tensors:
        return None
    unread = {ref for node in draws.nodes for ref in node.defined}
    unread -= {ref for node in draws.nodes if node.defined for ref in node.operands}
    outputs = list(dict.fromkeys([*outputs, *(term for term in draws.tensors if term.ref in unread), *draws.kept]))
    outputs += dice.choices(draws.tensors, k=dice.weighted({0: 6, 1: 3, 2: 1}))
    varied = () if limits.timed else limits.varied
    settings = {key: value for group, odds in varied if dice.chance(odds) for key, value in group.items()}
    case = replace(draws.case(outputs), settings=tuple(sorted({**settings, **limits.config}.items())))
    if not limits.timed and len(case.calls) <= _MOST_SIZES:
        more = _CALLS_BEFORE_A_REPLAY if _is_recorded(case) else int(limits.repeats and dice.chance(limits.repeats))
        case = replace(case, calls=(*case.calls, *(_reseeded(case.calls[-1], turn + 1) for turn in range(more))))
    with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):  # an op may have no derivative
        check_case(case)
        evaluate(case)
        # Where no op is watched, eager has shortcuts, which take fewer dtypes.
        for call in () if case.timed else case.calls:
            with_gradients(as_function(case.program, "cpu"), make_inputs(case.program, call, "cpu"))
        return case
    return None
