"""Holds a call's results against eager's. An element's allowance comes from how far jittered runs stray there."""

import math
import warnings
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from oracles.sampled.calls import Function, copied, overlapping_pairs, with_gradients
from oracles.sampled.guard import tensors_in
from oracles.sampled.jitter import Jitter
from oracles.verdict import Problem, Symptom, Verdict

# A few runs settle most calls. Only a result outside their allowance gets the rest, which can only widen it.
_FIRST_RUNS, _MORE_RUNS, _MOST_RUNS = 2, 6, 50
# Errors of about one ULP, or none, are what turn an equality or a `floor` the other way.
_STRENGTHS = (1, 1, 1 / 16, 1, 0, 1 / 8, 1, 1 / 16)
_MARGIN = 4  # times the farthest that a run has strayed
# An element that strays further than both sits on a branch or a pole, where no sample gives a bound.
_WIDE_SHARE, _WIDE_SIZE = 0.05, 1e-3
_FEW_INPUTS = 4
_CPU = torch.device("cpu")


class Expectation:
    """What `with_gradients(function, inputs)` may give, and leave in its inputs, which this does not change.

    Eager runs where the inputs are, and raises if it refuses them. `on_cpu` is the same function for inputs on a CPU.
    """

    def __init__(self, function: Function, inputs: Sequence[Any], on_cpu: Function | None = None) -> None:
        self._function, self._before = on_cpu or function, copied(inputs, _CPU)
        with warnings.catch_warnings(action="ignore"):
            results = with_gradients(function, after := copied(inputs))
        self._eager = [*results, *tensors_in(after)]
        tensors = [(at, each) for at, each in enumerate(inputs) if isinstance(each, Tensor)]
        leaves = [at for at, each in tensors if each.requires_grad]
        self.names = [f"output {at}" for at in range(len(results) - len(leaves))]
        self.names += [*(f"the gradient of input {at}" for at in leaves), *(f"input {at}" for at, _ in tensors)]
        self.values = list(map(_comparable, self._eager))
        self._strayed = [torch.zeros(each.shape, dtype=torch.float64) for each in self.values]
        self._runs = enumerate(islice(cycle(_STRENGTHS), _MOST_RUNS))
        self._sample(_FIRST_RUNS)

    def judge(self, results: Sequence[Tensor], inputs: Sequence[Any]) -> Verdict:
        actual = [*results, *tensors_in(inputs)]
        if problem := next(self._other_forms(actual), None):
            return Verdict((problem,))
        values = list(map(_comparable, actual))
        while (problems := tuple(self._other_values(values))) and self._sample(_MORE_RUNS):
            pass
        if not problems:
            problems = tuple(islice(self._other_sharing(actual), 1))
        shares = (each.isfinite().double().mean() for each in self._allowances()[: len(results)] if each.numel())
        return Verdict(problems, tuple(map(float, shares)))

    def allowances(self) -> list[Tensor]:
        """For each of `values`, how far a correct element may be from it. Infinite where it is undecided."""
        self._sample(_MOST_RUNS)
        return self._allowances()

    def _allowances(self) -> list[Tensor]:
        return [
            torch.where(strayed > _WIDE_SHARE * values.double().abs().nan_to_num(0, 0) + _WIDE_SIZE, math.inf, strayed)
            * _MARGIN
            for values, strayed in zip(self.values, self._strayed, strict=True)
        ]

    def _sample(self, runs: int) -> bool:
        """Whether any run was left to make."""
        batch = list(islice(self._runs, runs))
        for seed, strength in batch:
            inputs = copied(self._before)
            try:
                with warnings.catch_warnings(action="ignore"), Jitter(seed, strength) as jitter:
                    results = with_gradients(self._function, inputs)
                tensors = zip([*results, *tensors_in(inputs)], self.values, strict=True)
                distances = [_strayed(each, eager, jitter.open_in(each)) for each, eager in tensors]
            except (RuntimeError, IndexError, ValueError):  # as when rounding moves an index out of range
                distances = [torch.tensor(math.inf)] * len(self.values)
            self._strayed = list(map(torch.maximum, self._strayed, distances))
        return bool(batch)

    def _other_forms(self, actual: Sequence[Tensor]) -> Iterator[Problem]:
        if len(actual) != len(self._eager):
            yield Problem("count", f"expected {len(self._eager)} tensors in all, got {len(actual)}")
        for name, got, wanted in zip(self.names, actual, self._eager, strict=True):
            if got.shape != wanted.shape:
                yield Problem("shape", f"{name}: expected shape {list(wanted.shape)}, got {list(got.shape)}")
            if got.dtype != wanted.dtype:
                yield Problem("dtype", f"{name}: expected {wanted.dtype}, got {got.dtype}")
            if got.requires_grad != wanted.requires_grad and "gradient" not in name:
                yield Problem("requires-grad", f"{name}: expected requires_grad={wanted.requires_grad}")

    def _other_values(self, actual: Sequence[Tensor]) -> Iterator[Problem]:
        rows = zip(self.names, actual, self.values, self._allowances(), strict=True)
        # A gradient comes last, as a wrong value upstream would explain it.
        for name, got, wanted, allowed in sorted(rows, key=lambda row: "gradient" in row[0]):
            if (bad := _distance(got, wanted) > allowed).any():
                index = tuple(bad.nonzero()[0].tolist())
                symptom: Symptom = "nan" if (got.isnan() != wanted.isnan())[bad].all() else "values"
                symptom = "gradient" if "gradient" in name else "input-changed" if "input" in name else symptom
                within = f"within {allowed[index]:.2g}" if allowed[index] else "exactly"
                yield Problem(
                    symptom,
                    f"{name}: {int(bad.sum()):,} of {bad.numel():,} elements differ; at {list(index)}, expected "
                    f"{wanted[index].item()} {within}, got {got[index].item()}{self._inputs_at(index, got.shape)}",
                )

    def _other_sharing(self, actual: Sequence[Tensor]) -> Iterator[Problem]:
        kept = [at for at, name in enumerate(self.names) if "gradient" not in name]
        got, wanted = (overlapping_pairs([tensors[at] for at in kept]) for tensors in (actual, self._eager))
        for pair in sorted(got ^ wanted):
            names = " and ".join(self.names[kept[at]] for at in pair)
            how = (
                "share memory, and in eager they do not" if pair in got else "do not share memory, as they do in eager"
            )
            yield Problem("sharing", f"{names} {how}")

    def _inputs_at(self, index: tuple[int, ...], shape: torch.Size) -> str:
        shown = []
        for at, each in enumerate(self._before if len(self._before) <= _FEW_INPUTS else ()):
            if not isinstance(each, Tensor):
                shown.append(f"input {at} is {each}")
            elif each.shape == shape or each.numel() == 1:
                shown.append(f"input {at} was {(each if each.numel() == 1 else each[index]).item()}")
        return f"; there, {', '.join(shown)}" if shown else ""


def _comparable(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu().resolve_conj()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.double() if tensor.is_floating_point() else tensor


def _strayed(tensor: Tensor, eager: Tensor, is_open: Tensor) -> Tensor:
    """Noise alone may miss an open element: a few draws never make a whole row of bools false, say."""
    return _distance(_comparable(tensor), eager).masked_fill(
        is_open[..., None] if tensor.is_complex() else is_open, math.inf
    )


def _distance(first: Tensor, second: Tensor) -> Tensor:
    """Integers are either equal or infinitely far apart, and so are NaNs and infinities."""
    apart = (first - second).abs().nan_to_num(math.inf, math.inf) if first.is_floating_point() else math.inf
    same = (first == second) | (first.isnan() & second.isnan())
    return torch.where(same, torch.zeros((), dtype=torch.float64), apart)
