"""What a call must do, worked out before it is made."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fuser import FusionDefinition, FusionError
from fuser.ir import Program, verify
from fuser.ir.arguments import argument_types, flatten
from oracles.bounds.interval import Bounds
from oracles.comparison import compare, decided_share
from oracles.interpreter import Interpreter, device_of, matmul_settings, requested_orders
from oracles.liberties import intervals_for
from oracles.moments import check_spread, expected_spreads
from oracles.movement import TooLarge, check_size, unexpanded
from oracles.numerics import STRICT, Numerics
from oracles.snapshot import Snapshot
from oracles.verdict import Problem, Verdict

# With inputs up to this size the CPU is done before a GPU has had its kernels launched.
_SMALL_INPUT = 2**16


class Expectation:
    """Made by `expect`. It holds copies of the inputs, so it stays good whatever happens to them."""

    def __init__(self, program: Program, inputs: Sequence[object], device: torch.device, numerics: Numerics) -> None:
        self._input_count = len(inputs)
        self._snapshots = {
            position: Snapshot(given, device) for position, given in enumerate(inputs) if isinstance(given, Tensor)
        }
        copies = [self._snapshots[at].value if at in self._snapshots else given for at, given in enumerate(inputs)]
        interpreter = Interpreter(intervals_for(numerics, matmul_settings(inputs)), device)
        values = interpreter.run(program, copies, inputs)
        self._shared = [interpreter.shared.get(output) for output in program.outputs if output.alias is None]
        positions = {spec.value: position for position, spec in enumerate(program.inputs)}
        self._orders = requested_orders(program)
        self._spreads = expected_spreads(program, {value: inputs[at] for value, at in positions.items()})
        self._returned: list[Bounds] = []
        self._written: dict[int, Bounds] = {}
        for output, bounds in zip(program.outputs, values, strict=True):
            check_size(bounds.shape, device)
            if output.alias is None:
                self._returned.append(bounds)
            else:
                self._written[positions[output.alias]] = bounds
        self._decided = tuple(decided_share(bounds) for bounds in values if 0 not in bounds.shape)

    def judge(self, outputs: Sequence[Tensor], inputs_after: Sequence[object] | None = None) -> Verdict:
        """The verdict on what the call returned, and on what it did to its inputs if those are given."""
        problems = self._judge_outputs(outputs)
        if inputs_after is not None:
            inputs = flatten(inputs_after)
            problems += self._judge_inputs(inputs)
            if not any(problems):
                problems += self._judge_sharing(outputs, inputs)
        return Verdict(tuple(problem for problem in problems if problem is not None), self._decided)

    def _judge_outputs(self, outputs: Sequence[Tensor]) -> list[Problem | None]:
        if not isinstance(outputs, list | tuple):
            return [Problem("count", f"expected a list of {len(self._returned)} outputs, got {type(outputs).__name__}")]
        if len(outputs) != len(self._returned):
            return [Problem("count", f"expected {len(self._returned)} outputs, got {len(outputs)}")]
        return [
            compare(f"output {position}", output, bounds, order)
            or (check_spread(f"output {position}", output, spread) if spread else None)
            for position, (output, bounds, order, spread) in enumerate(
                zip(outputs, self._returned, self._orders, self._spreads, strict=True)
            )
        ]

    def _judge_inputs(self, inputs: Sequence[object]) -> list[Problem | None]:
        tensors = {position: given for position, given in enumerate(inputs) if isinstance(given, Tensor)}
        if len(inputs) != self._input_count or tensors.keys() != self._snapshots.keys():
            raise ValueError("inputs_after: expected the list of inputs that `expect` was given, got another")
        problems = [
            compare(f"input {position}, written through alias_input", tensors[position], bounds)
            for position, bounds in self._written.items()
        ]
        written = [tensors[position].detach() for position in self._written]
        for position, snapshot in self._snapshots.items():
            if change := snapshot.change(tensors[position], written):
                problems.append(Problem("input-changed", f"input {position}: {change}"))
        return problems

    def _judge_sharing(self, outputs: Sequence[Tensor], inputs: Sequence[Any]) -> Iterator[Problem]:
        """A copy has the right values, but loses whatever the caller writes to it next."""
        for position, (output, shared) in enumerate(zip(outputs, self._shared, strict=True)):
            if shared is not None and _place(output) != _place(shared.of(inputs[shared.position].detach())):
                text = f"output {position}: expected the memory of input {shared.position}, which alias_input writes"
                yield Problem("sharing", f"{text}, got a copy")


def _place(tensor: Tensor) -> tuple[int, ...]:
    return tensor.data_ptr(), *(step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def expect(
    program: Program | FusionDefinition,
    inputs: Sequence[object],
    *,
    skips_rounding: bool = False,
    numerics: Numerics = STRICT,
) -> Expectation:
    """Bounds on a call's results. Call it before the target runs.

    `numerics` are the liberties that the target takes; `skips_rounding` is short for the one of that name.
    Raises FusionError if the call is invalid, and TooLarge.
    """
    if isinstance(program, FusionDefinition):
        program = program.program
    elif not isinstance(program, Program):
        raise FusionError(f"program: expected a FusionDefinition or a Program, got {type(program).__name__}")
    inputs = flatten(inputs)
    verify(program, argument_types(program, inputs))  # only to refuse: the types that it finds go unused
    device = device_of(inputs)
    if all(unexpanded(given).numel() <= _SMALL_INPUT for given in inputs if isinstance(given, Tensor)):
        device = torch.device("cpu")
    try:
        return Expectation(
            program, inputs, device, replace(numerics, skips_rounding=True) if skips_rounding else numerics
        )
    except torch.OutOfMemoryError as error:
        raise TooLarge(f"the oracle ran out of memory on {device}") from error


def check(
    program: Program | FusionDefinition,
    inputs: Sequence[object],
    outputs: Sequence[Tensor],
    *,
    skips_rounding: bool = False,
    numerics: Numerics = STRICT,
) -> Verdict:
    """The verdict on `outputs`, given `inputs` as they were before the call. To check writes too, use `expect`."""
    return expect(program, inputs, skips_rounding=skips_rounding, numerics=numerics).judge(outputs)
