"""From a graph and its real inputs to an entry that is checked against it."""

import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from corpus.capture.tensors import check_inputs, copies, recipes_for
from corpus.capture.translation import RandomError, Translation, check_graph
from corpus.entry import Entry
from corpus.pytorch.case import TorchCase
from corpus.pytorch.inputs import make_input, make_inputs
from corpus.pytorch.settings import allowed_settings
from corpus.pytorch.source import as_function
from corpus.pytorch.transcript import Value
from corpus.pytorch.validity import check_case
from corpus.store import save_entry
from fuser import FusionError
from oracles.sampled import Guard, with_gradients
from oracles.sampled.guard import tensors_in


class Captured(NamedTuple):
    """One graph. Without an entry, `notes` says why."""

    entry: Path | None
    ops: int
    notes: tuple[str, ...]


def save_graph(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    out: Path,
    source: str,
    target: str,
    settings: Mapping[str, object],
    grad: bool = True,
    remarks: Sequence[str] = (),
) -> Captured:
    """For a backend to call. It changes neither its arguments nor torch's state."""
    notes = list(remarks)
    device = max((each.device for each in tensors_in(examples)), key=lambda each: each.type != "cpu", default=None)
    device = device or torch.device("cpu")
    autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    subject = _Graph(graph, device, torch.is_grad_enabled(), autocast)
    random_state = torch.random.fork_rng([device] if device.type == "cuda" else [])
    try:
        # Modes belong to a thread. So a new one has none of Dynamo's, and what the graph sets there ends with it.
        with random_state, warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(1) as thread:
            case = thread.submit(subject.case, examples, grad, notes).result()
    except Exception as error:  # whatever it is, the user's program goes on
        reason = str(error).strip().partition("\n")[0]
        named = reason if isinstance(error, FusionError | RandomError) else f"{type(error).__name__}: {reason}"
        return Captured(None, 0, (f"a graph of {source} is not saved: {named:.500}", *notes[len(remarks) :]))
    if torch.get_default_dtype() is not torch.float32:
        notes.append(f"the default dtype was {torch.get_default_dtype()}, and the entry runs with torch.float32")
    is_dynamic = any(isinstance(each, torch.SymInt) for each in examples)
    case = replace(case, settings=allowed_settings({**settings, **({"dynamic": True} if is_dynamic else {})}, notes))
    entry = Entry(
        case,
        target=target,
        title=f"A graph of {source}",
        origin={"source": "capture"},
        environment={"torch": str(torch.__version__), "device": device.type},
        notes=tuple(dict.fromkeys(notes)),
    )
    return Captured(save_entry(entry, out), len(case.program.nodes), entry.notes)


class _Graph(NamedTuple):
    """With the modes that it starts in."""

    module: fx.GraphModule
    device: torch.device
    grad_enabled: bool
    autocast: torch.dtype | None

    def case(self, examples: Sequence[Any], grad: bool, notes: list[str]) -> TorchCase:
        check_graph(self.module)
        placeholders = self.module.graph.find_nodes(op="placeholder")
        real = [each.node.hint if isinstance(each, torch.SymInt) else each for each in examples]
        check_inputs(real)
        written = self._written(real)
        if not grad:
            real = [each.detach() if torch.is_tensor(each) else each for each in real]
        sizes = _sizes(placeholders)
        given = {
            at: each.item() if _is_wrapped_number(placeholders[at]) else each
            for at, each in enumerate(real)
            if at not in sizes
        }
        call, places = recipes_for(list(given.values()), notes)
        positions = dict(zip(given, places, strict=True))
        wanting = {positions[at] for at, each in given.items() if getattr(each, "requires_grad", False)}

        translation, held, inputs = Translation(self.device, notes), list[Any](), list[Value]()
        for position, recipe in enumerate(call):
            held.append(make_input(recipe, held, self.device, position in wanting))
            inputs.append(translation.add_input(held[-1]))
        arguments = {at: inputs[position] for at, position in positions.items()}
        # An input of a case is a leaf, and autograd lets nothing write to one.
        cloned = {at for at in written if real[at].grad_fn}
        arguments |= {at: translation.call(".clone", [arguments[at]], {}) for at in sorted(cloned)}
        with torch.set_grad_enabled(self.grad_enabled), self._autocast():
            for at, (owner, dim) in sizes.items():
                if placeholders[at].users:
                    arguments[at] = translation.call(".size", [arguments[owner], dim], {})
            returned = translation.follow(self.module, [arguments.get(at) for at in range(len(real))])
        program = translation.program([returned, [arguments[at] for at in sorted(cloned)]])
        check_case(case := TorchCase(program, ((*call, *translation.constants),)))
        self._check(case, real, positions, sorted(cloned))
        return case

    def _autocast(self) -> torch.autocast:
        """Without its cache, as torch.compile traces: a weight that is used twice is cast twice."""
        return torch.autocast(self.device.type, self.autocast, self.autocast is not None, cache_enabled=False)

    def _run(self, *inputs: Any) -> list[Tensor]:
        with torch.set_grad_enabled(self.grad_enabled), self._autocast():
            return tensors_in(fx.Interpreter(self.module).run(*inputs))

    def _written(self, real: Sequence[Any]) -> set[int]:
        inputs = copies(real)
        versions = {at: each._version for at, each in enumerate(inputs) if torch.is_tensor(each)}
        self._run(*inputs)
        return {at for at, version in versions.items() if inputs[at]._version != version}

    def _check(self, case: TorchCase, real: Sequence[Any], positions: Mapping[int, int], cloned: list[int]) -> None:
        """In eager, the case must give the graph's outputs and gradients, and leave the same in its inputs."""
        ours, theirs = make_inputs(case.program, case.calls[0], self.device), copies(real)
        tensors = sorted((at for at in positions if torch.is_tensor(ours[positions[at]])), key=positions.__getitem__)
        leaves = [theirs[at] for at in tensors if ours[positions[at]].requires_grad]
        theirs = [each.clone() if at in cloned else each for at, each in enumerate(theirs)]
        expected = with_gradients(lambda *_: [*self._run(*theirs), *(theirs[at] for at in cloned)], leaves)
        with Guard():  # type: ignore[no-untyped-call]
            actual = with_gradients(as_function(case.program, self.device), ours)
        expected += [theirs[at] for at in tensors if at not in cloned]
        actual += [ours[positions[at]] for at in tensors if at not in cloned]
        try:
            torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False)
        except AssertionError as error:
            raise FusionError(f"in eager, its entry would differ from it: {' '.join(str(error).split())}") from None


def _is_wrapped_number(placeholder: fx.Node) -> bool:
    source = placeholder.meta.get("grapharg")
    return source is not None and source.pass_arg_as_tensor and not source.is_tensor


def _sizes(placeholders: Sequence[fx.Node]) -> dict[int, tuple[int, int]]:
    """The inputs that Dynamo adds for dynamic sizes, each with the tensor and the axis that it is the size of."""
    examples = [node.meta.get("example_value") for node in placeholders]
    axes = {
        str(size): (at, dim)
        for at, each in reversed(list(enumerate(examples)))
        if isinstance(each, Tensor)
        for dim, size in enumerate(each.shape)
    }
    return {
        at: axes[str(each)] for at, each in enumerate(examples) if isinstance(each, torch.SymInt) and str(each) in axes
    }
