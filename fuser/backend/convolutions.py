"""Lays a network's images out channels-last, as cuDNN's tensor-core kernels want them.

Given another layout, cuDNN transposes each operand and each result. A region reads and writes any layout, so here
that is done once at each end of the network. The caller and torch's other ops still get eager's strides.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from fuser.backend.conform import is_left
from fuser.backend.prepare import is_draw, is_write
from fuser.backend.results import Result
from fuser.backend.translate import RULES
from fuser.backend.values import (
    Memory,
    example,
    hint,
    is_dense,
    is_plain,
    is_tensor,
    memory_of,
    outermost_first,
    static,
)
from fuser.backend.views import VIEWS

aten: Any = torch.ops.aten
_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_CONTIGUOUS, _CHANNELS_LAST = [0, 1, 2, 3], [0, 2, 3, 1]


def lay_out_images(graph: Graph) -> None:
    """Of an inference graph, or of both passes before they are split, so that what is saved is channels-last too."""
    convolutions = graph.find_nodes(op="call_function", target=aten.convolution.default)
    # Around a single one there would be as many transposes as before.
    if len(convolutions) < 2 or not all(map(_gains, convolutions)):
        return
    returned = memory_of(graph.output_node().all_input_nodes)
    as_traced: dict[Node, Node] = {}  # for each node that is channels-last now, a copy with its traced strides
    transposed: dict[Node, Node] = {}  # for each other image that a convolution reads, a channels-last copy

    def relay(node: Node) -> None:
        with graph.inserting_after(node):
            copy = graph.call_function(aten.clone.default, (node,), {"memory_format": torch.contiguous_format})
        # The copy takes over the traced value, since the views of that will be views of the copy.
        copy.meta, node.meta = node.meta, node.meta | {"val": _channels_last(example(node))}
        as_traced[node] = copy

    def for_cudnn(image: Node, user: Node) -> Node:
        if image not in transposed:
            with graph.inserting_before(user):
                copy = graph.call_function(aten.clone.default, (image,), {"memory_format": torch.channels_last})
            copy.meta = user.meta | {"val": _channels_last(example(image))}
            transposed[image] = copy
        return transposed[image]

    for node in list(graph.nodes):
        maker = node.all_input_nodes[0] if node.target is operator.getitem else node
        if node.target in _CONVOLUTIONS:
            for image in filter(_lies_otherwise, node.all_input_nodes):
                node.replace_input_with(image, for_cudnn(image, node))
        elif not _takes_any_layout(node, returned):
            for image in as_traced.keys() & node.all_input_nodes:
                node.replace_input_with(image, as_traced[image])
        follows = maker.target in _CONVOLUTIONS or as_traced.keys() & maker.all_input_nodes
        # With one channel or one pixel an image lies both ways, but torch still picks layouts by its strides.
        # Only a convolution's gradients are spared that copy, or each 1 x 1 weight would cost one.
        changes = _lies_otherwise if maker.target is aten.convolution_backward.default else _is_image
        if follows and changes(node) and _runs_in_order(example(node), _CONTIGUOUS):
            relay(node)
    for copy in as_traced.values():
        if not copy.users:
            graph.erase_node(copy)


def _gains(convolution: Node) -> bool:
    """Whether it runs on tensor cores. With several groups it does not, but one for each channel gains in 16 bits."""
    if not _is_image(convolution):
        return False
    result, weight = example(convolution), example(convolution.args[1])  # type: ignore[arg-type]
    is_whole = bool(convolution.args[-1] == 1)  # in one group
    if result.dtype is torch.float32:
        return is_whole and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return result.dtype in (torch.float16, torch.bfloat16) and (is_whole or static(weight.size(1)) == 1)


def _takes_any_layout(node: Node, returned: Memory) -> bool:
    if node.target in (aten.alias.default, aten.detach.default):
        return not memory_of([node]) & returned  # the caller could tell a copy from an alias
    if not all(is_plain(each) for each in tree_leaves(example(node)) if isinstance(each, torch.Tensor)):
        return False  # its layout could not be restored
    has_rule = node.op == "call_function" and (node.target in RULES or Result(node.target, 0) in RULES)
    return has_rule and not (node.target in VIEWS or is_left(node) or is_write(node) or is_draw(node))


def _is_image(node: Node) -> bool:
    return is_tensor(node) and example(node).ndim == 4 and is_plain(example(node))


def _lies_otherwise(node: Node) -> bool:
    return _is_image(node) and not _runs_in_order(example(node), _CHANNELS_LAST)


def _runs_in_order(tensor: torch.Tensor, order: list[int]) -> bool:
    long = [dim for dim in outermost_first(tensor) if hint(tensor.size(dim)) > 1]
    return is_dense(tensor) and long == [dim for dim in order if dim in long]


def _channels_last(image: Any) -> torch.Tensor:
    with image.fake_mode:
        return torch.empty_like(image, memory_format=torch.channels_last)
