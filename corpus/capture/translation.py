"""Follows one of Dynamo's graphs on real values. What is no listed operator is traced to those of ATen."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import _get_qualified_name, map_aggregate

from corpus.capture.tensors import check_inputs, copies, recipe_of
from corpus.pytorch.case import Recipe
from corpus.pytorch.operators import writes
from corpus.pytorch.transcript import Transcript, Value, held_by
from fuser import FusionError

_AUTOCAST = ("_enter_autocast", "_exit_autocast")
_DATA = "._get_data_attr"  # how Dynamo spells `tensor.data`
# The calls by which Dynamo enters the modes that an entry has no spelling for.
_MODES = {
    "_enter_inference_mode": "enters inference_mode; use no_grad instead",
    **{f"_{name}_increment_nesting": f"uses torch.func.{name}" for name in ("vmap", "grad", "jvp")},
}


def check_graph(graph: fx.GraphModule) -> None:
    """Before anything runs, since a custom op or a collective may do harm if it runs once more."""
    for node in graph.graph.nodes:
        target = node.target
        is_foreign = isinstance(target, OpOverload | OpOverloadPacket) and not str(target).startswith(
            ("aten.", "prims.")
        )
        if is_foreign or isinstance(target, HigherOrderOperator) or node.op == "call_module":
            raise FusionError(f"{target} is not among the operators that an entry may name")
        if mode := _MODES.get(getattr(target, "__name__", "")):
            raise FusionError(f"it {mode}")


class Translation(Transcript):
    def __init__(self, device: torch.device, notes: list[str]) -> None:
        super().__init__(device)
        self.constants: list[Recipe] = []  # the last inputs
        self._device, self._notes = device, notes

    def follow(self, graph: fx.GraphModule, arguments: Sequence[Any], depth: int = 0) -> Any:
        """What the graph returns. `depth` is 1 for a trace from before dispatch, and 2 for one from after."""
        values = dict(zip(graph.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in graph.graph.nodes:
            args, keywords = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "get_attr":
                check_inputs([constant := attrgetter(node.target)(graph)])
                self.constants.append(recipe_of(constant))
                values[node] = self.add_input(constant.detach().clone())
            elif node.op == "output":
                return args[0]
            elif node.op != "placeholder":
                values[node] = self._called(node.target, args, keywords, depth)

    def _called(self, target: Any, args: Any, keywords: Any, depth: int) -> Any:
        is_method = isinstance(target, str)
        path = f".{target}" if is_method else _get_qualified_name(target).removeprefix("_")
        function = (lambda first, *rest, **named: getattr(first, target)(*rest, **named)) if is_method else target
        tensors = _tensors_in((args, keywords))
        if path.endswith(_AUTOCAST):
            return function(*args, **keywords)
        if path.endswith(_DATA):
            self._notes.append("`.data` is saved as `.detach()`")
            return self.call(".detach", args, {})
        if path == ".item" and not tensors:  # a Python float, which Dynamo had wrapped in a tensor
            return args[0]
        if torch.is_autocast_enabled(self._device.type) and tensors and path not in ("operator.getitem", ".size"):
            return self._traced(function, args, keywords, 2)  # only now do the casts show
        try:
            return self._checked_call(path, args, keywords, tensors)
        except FusionError:
            is_composite = not isinstance(target, OpOverload) or target._can_decompose()
            if depth == 2 or not is_composite:
                raise
        if not tensors:
            with suppress(TypeError):
                if isinstance(number := function(*held_by(args), **held_by(keywords)), int | float):
                    self._notes.append(f"the result of {path.lstrip('.')} is fixed at its value in this call")
                    return number
        return self._traced(function, args, keywords, depth + 1)

    def _checked_call(self, path: str, args: Any, keywords: Any, tensors: list[Value]) -> Any:
        state, versions = self._random_state(), [each.held._version for each in tensors]
        result = self.call(path, args, keywords)
        if not torch.equal(state, self._random_state()):
            raise RandomError(f"{path.lstrip('.')} draws random numbers, which eager and a compiler draw differently")
        if versions != [each.held._version for each in tensors] and not writes(node := self.nodes[-1]):
            # As in `F.hardtanh(x, 0, 6, True)`.
            if node.args[-1] is not True:
                raise FusionError(f"{path.lstrip('.')} writes to an operand")
            self.nodes[-1] = replace(node, args=node.args[:-1], keywords=(*node.keywords, ("inplace", True)))
        return result

    def _traced(self, function: Callable[..., Any], args: Any, keywords: Any, depth: int) -> Any:
        tensors = list(dict.fromkeys(_tensors_in((args, keywords))))
        results: list[Any] = []

        def of_tensors(*given: torch.Tensor) -> list[Any]:
            held: dict[Any, Any] = dict(zip(tensors, given, strict=True))
            actual: Any = held_by(map_aggregate((args, keywords), lambda each: held.get(each, each)))
            results.append(function(*actual[0], **actual[1]))
            return list(results[0]) if isinstance(results[0], tuple | list) else [results[0]]

        graph = make_fx(of_tensors, pre_dispatch=depth == 1)(*(given := copies(held_by(tensors))))
        constants = (attrgetter(node.target)(graph) for node in graph.graph.find_nodes(op="get_attr"))
        addresses = {each.data_ptr() for each in given if each.numel()}
        if any(torch.is_tensor(each) and each.data_ptr() in addresses for each in constants):
            raise FusionError(f"tracing cannot follow {getattr(function, '__name__', function)}")
        for node in reversed(graph.graph.nodes):
            if not node.users and node.target is torch.ops.aten.detach.default:  # autograd's own
                graph.graph.erase_node(node)
        with torch.autocast(self._device.type, enabled=False):
            values = self.follow(graph, tensors, depth)
        return tuple(values) if isinstance(results[0], tuple | list) else values[0]

    def _random_state(self) -> torch.Tensor:
        return torch.cuda.get_rng_state(self._device) if self._device.type == "cuda" else torch.get_rng_state()


class RandomError(Exception):
    """No other spelling of the op would help."""


def _tensors_in(arguments: Any) -> list[Value]:
    leaves: list[Any] = []
    map_aggregate(arguments, leaves.append)
    return [each for each in leaves if isinstance(each, Value) and torch.is_tensor(each.held)]
