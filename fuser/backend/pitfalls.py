"""What AOTAutograd traces wrongly, seen in Dynamo's graph before it does.

Each is respelled, or else the graph runs eagerly.
`fusefuzz replay corpus/entries/torch` shows whether torch still has these faults.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from inspect import signature
from itertools import chain
from math import inf, prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from fuser.backend.fallback import MistracedError
from fuser.backend.values import Memory, hint, static, storage_of
from fuser.ir.layout import may_overlap

_Inputs = dict[StorageWeakRef, list[tuple[Tensor, Tensor]]]  # by their memory; each as traced, and the real one

_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
_SUMS = ("add", "add_", "sub", "sub_", "subtract", "subtract_", "rsub")
_WRITING_OPERATORS = "setitem iadd isub imul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift".split()  # noqa: SIM905
# Named as if they wrote elements: some change only a tensor's description, and the last are Python's operators.
_WITHOUT_WRITING = ("requires_grad_", "detach_", "t_", "transpose_", "squeeze_", "unsqueeze_", "and_", "or_")
# Functionalization takes a write back through these by arithmetic, or loses the elements that they leave out.
_WITHOUT_INVERSE = ("unfold", "expand", "expand_as", "broadcast_to", "broadcast_tensors")
_INTO_PIECES = ("unbind", "split", "split_with_sizes", "chunk")
_STANDS_FOR = "fuser_stands_for"  # a key of Node.meta: the copies that were taken out, in which views were traced


def respell(module: GraphModule) -> None:
    graph = module.graph
    for node in list(graph.nodes):
        if _is_idle_dropout(node):  # it would be traced as a copy
            node.replace_all_uses_with(source := node.all_input_nodes[0])
            source.meta.setdefault(_STANDS_FOR, set()).update(_memory(node))
            graph.erase_node(node)
        elif (leaky := _as_leaky_relu(node)) is not None:  # it would be traced as a draw, and two copies
            node.target, node.args, node.kwargs = functional.leaky_relu, leaky[:2], {"inplace": leaky[2]}
        elif node.target is operator.pow and isinstance(node.args[0], int | float) and _is_strided(node):
            node.target = torch.pow  # a graph that runs eagerly is printed, and `-2 ** x` is not `(-2) ** x`
        elif _name(node) == "fill_diagonal_" and not _wraps(node):
            node.op, node.target = "call_function", fill_diagonal_
        elif _name(node) in _SUMS and "alpha" in node.kwargs and _has_symbolic_float(node):
            (first, second), is_reversed = node.args, _name(node) == "rsub"
            with graph.inserting_before(node):  # as the number becomes a tensor, keywords are dropped
                scaled = graph.call_function(operator.mul, (first if is_reversed else second, node.kwargs["alpha"]))
            node.args = (scaled, second) if is_reversed else (first, scaled)
            node.kwargs = {name: given for name, given in node.kwargs.items() if name != "alpha"}
    module.recompile()


def fill_diagonal_(tensor: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    """torch's is traced with the tensor's offset built in, which nothing guards. The name marks it as a write."""
    diagonal = tensor
    while diagonal.ndim > 1:
        diagonal = diagonal.diagonal()
    diagonal.fill_(fill_value)
    return tensor


def refuse_pitfalls(module: GraphModule, inputs: Sequence[Any]) -> None:
    """Raises MistracedError. `inputs` are the real ones."""
    written = [target for node in module.graph.nodes for target in _written(node)]
    results = list(filter(_is_strided, module.graph.output_node().all_input_nodes))
    given: _Inputs = defaultdict(list)
    for node, real in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if _is_strided(node):
            given[_storage(node)].append((_value(node), real))
    reasons = chain(
        _of_addresses(module.graph, written, given),
        _of_views(written, results, given),
        _of_written_inputs(written, results, given),
    )
    if reason := next(reasons, None):
        raise MistracedError(reason)


def _of_addresses(graph: Graph, written: Sequence[Node], given: _Inputs) -> Iterator[str]:
    """These ops count in the storage, and a written input's new value is traced as lying in one of its own."""
    changed = set(map(_storage, written)) & given.keys()
    for node in graph.nodes:
        if _name(node) == "fill_diagonal_" and _wraps(node):
            yield "it fills a diagonal that wraps"
        addresses = _name(node) == "as_strided" and _is_strided(node) and _storage(node) in changed
        if addresses and any(real.nbytes < real.untyped_storage().nbytes() for _, real in given[_storage(node)]):
            yield "it takes as_strided of a written input that is only a part of its storage"


def _of_views(written: Sequence[Node], results: Sequence[Node], given: _Inputs) -> Iterator[str]:
    for view in _views_behind(written):
        if _name(view) in _WITHOUT_INVERSE or _views_as_dtype(view):
            yield f"it writes through {_name(view)}"
    returned = Counter(map(_storage, results))
    tracked = [each for each in written if _value(each).requires_grad and returned[_storage(each)] > 1]
    if any(_name(view) == "detach" for view in _views_behind(tracked)):
        yield "it writes a value with a gradient through detach, to memory that it returns twice"
    shared = [each for each in results if _storage(each) in given or returned[_storage(each)] > 1]
    if any(map(_views_as_dtype, _views_behind(shared))):
        yield "it returns a view(dtype) of an input, or of another result"


def _of_written_inputs(written: Sequence[Node], results: Sequence[Node], given: _Inputs) -> Iterator[str]:
    tracked = {_storage(target) for target in written if _value(target).requires_grad} & given.keys()
    for storage in set(map(_storage, written)) & given.keys():
        fakes, reals = zip(*given[storage], strict=True)
        if len(reals) > 1 and torch._C._dynamo.guards.compute_overlapping_tensors(list(reals), symbolic=False):
            yield "an input that is written overlaps another"
        if any(may_overlap(real.shape, real.stride()) for real in reals if real.numel()):
            yield "the elements of an input that is written share memory"
        if any(real.dtype is torch.float64 and real.is_cpu and not real.ndim for real in reals):
            yield "it writes to a 0-d float64 input"  # which is taken for a Python number
        returned = [each for each in results if _storage(each) == storage]
        if any(_value(each) is fake for each in returned for fake in fakes) and tracked - {storage}:
            yield "it returns a written input itself, beside a write that has a gradient"
        is_in_pieces = any(_name(view) in _INTO_PIECES for view in _views_behind(returned))
        if is_in_pieces and any(_value(each).requires_grad for each in returned):
            yield "it returns one of several pieces of a written input, with gradients"
        if any(each.op != "placeholder" for each in returned) and any(map(_is_part_and_dynamic, fakes)):
            yield "it returns a view of a written input that has dynamic shapes, and gaps or an offset"


def _storage(node: Node) -> StorageWeakRef:
    return storage_of(_value(node))


def _value(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _is_strided(node: object) -> bool:
    return isinstance(node, Node) and _has_strides(_value(node))


def _has_strides(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def _name(node: Node) -> str:
    """Of a call's method or function, without the overload."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name.partition(".")[0] if node.op.startswith("call") else ""


def _has_symbolic_float(node: Node) -> bool:
    return len(node.args) == 2 and isinstance(_value(node.args[1]), torch.SymFloat)


def _wraps(fill: Node) -> bool:
    return any((*fill.args[2:], fill.kwargs.get("wrap")))


def _arguments(call: Any) -> dict[str, Any]:
    """Of a node that calls a Python function: all of them, by name and in order."""
    bound = signature(call.target).bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    return bound.arguments


def _is_idle_dropout(node: Node) -> bool:
    if node.target not in _DROPOUTS:
        return False
    given = _arguments(node)
    chance = given["p"]
    return isinstance(chance, int | float) and 0 <= chance <= 1 and (chance == 0 or given["training"] is False)


def _as_leaky_relu(node: Node) -> tuple[Any, float, Any] | None:
    """The arguments of one, if `node` is an `rrelu` outside training."""
    if node.target is not functional.rrelu:
        return None
    x, lower, upper, training, inplace = _arguments(node).values()
    are_numbers = isinstance(lower, int | float) and isinstance(upper, int | float)
    is_plain = are_numbers and -inf < lower <= upper < inf and training is False
    return (x, (lower + upper) / 2, inplace) if is_plain else None


def _written(node: Node) -> list[Node]:
    name = _name(node)
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _WITHOUT_WRITING
    writes_first = is_in_place or name.strip("_") in _WRITING_OPERATORS or node.kwargs.get("inplace") is True
    return list(filter(_is_strided, tree_leaves([node.args[:1] if writes_first else (), node.kwargs.get("out")])))


def _views_behind(nodes: Sequence[Node]) -> Iterator[Node]:
    """The calls that lead to each of `nodes` from the tensor whose memory it lies in."""
    seen = set()
    for step in nodes:
        while step not in seen and (source := _source(step)):
            seen.add(step)
            yield step
            step = source


def _source(step: Node) -> Node | None:
    memory = _memory(step)
    return next((node for node in step.all_input_nodes if _memory(node) & memory), None)


def _memory(node: Node) -> Memory:
    own = {storage_of(each) for each in tree_leaves(_value(node)) if _has_strides(each)}
    return own.union(node.meta.get(_STANDS_FOR, ()))


def _views_as_dtype(view: Node) -> bool:
    """Even as the one that it has: autograd does not follow such a view."""
    return _name(view) == "view" and any(isinstance(each, torch.dtype) for each in (*view.args, *view.kwargs.values()))


def _is_part_and_dynamic(fake: Tensor) -> bool:
    sizes, strides = list(map(hint, fake.shape)), list(map(hint, fake.stride()))
    reach = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return None in map(static, fake.shape) and hint(fake.storage_offset()) + reach >= prod(sizes) > 0
