"""Holds each op to eager while it is traced: its results get eager's dtypes and strides, or it is left to torch.

This is done while tracing so that later ops, and the backward pass, are traced from the corrected results.
"""

import logging
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils._pytree import tree_leaves

from fuser.backend.fallback import refusing_untraceable
from fuser.backend.probe import RefusedError, Result, probe
from fuser.backend.values import hint, innermost_first, is_dense, is_plain
from fuser.errors import UnsupportedError

Decomposition = Callable[..., Any]

# Like views, these take any dtype and are traced by eager's own logic. No stand-in would fit their positions.
_TRUSTED = """
    copy copy_ lift_fresh_copy new_empty new_empty_strided select_backward select_scatter slice_backward slice_scatter
    diagonal_scatter _efficientzerotensor _unsafe_view rand
""".split()  # noqa: SIM905
_LEFT = "fuser_left"  # a key of Node.meta
_LOG = logging.getLogger("fuser.backend")
# Eager never runs the pieces of a decomposed op, so it has no say in them.
_outer_op: ContextVar[OpOverload | None] = ContextVar("outer_op", default=None)


def conforming(decompositions: Mapping[Any, Decomposition], whole: Collection[Any]) -> dict[Any, Decomposition]:
    """A table for tracing, of `decompositions` and of the ops that are traced `whole`."""
    probed = [
        op
        for op in (*whole, *decompositions)
        if op.namespace == "aten" and not op.is_view and op.overloadpacket.__name__ not in _TRUSTED
    ]
    return {**decompositions, **{op: partial(_trace, op, decompositions.get(op)) for op in probed}}


def is_left(node: Node) -> bool:
    """Whether torch has to run `node`: to raise its own error, or to make a view that a region takes as an input."""
    return _LEFT in node.meta


def leave(node: Node) -> None:
    node.meta[_LEFT] = True


def _trace(op: OpOverload, decomposition: Decomposition | None, /, *args: Any, **keywords: Any) -> Any:
    """Runs in place of `op`. The result NotImplemented has torch record `op` itself."""
    if (outer := _outer_op.get()) is not None:
        return decomposition(*args, **keywords) if decomposition and op is not outer else NotImplemented
    token = _outer_op.set(op)
    try:
        try:
            expected = probe(op, args, keywords)
        except UnsupportedError as reason:
            _LOG.debug("%s is left to torch: %s", op, reason)
            return _left(partial(op, *args, **keywords), isinstance(reason, RefusedError))
        try:
            results = (decomposition or op)(*args, **keywords)
        except (ValueError, TypeError) as reason:  # torch's decompositions check some arguments more than eager does
            _LOG.debug("%s is left to torch: %s", op, reason)
            return _left(partial(op, *args, **keywords), may_raise=False)
        if isinstance(results, tuple | list):
            return tuple(map(_conformed, results, expected))
        eager = expected[0]
        if eager and _was_in_place(op) and is_dense(args[0]):
            eager = eager._replace(order=innermost_first(args[0]))
        return _conformed(results, eager)
    finally:
        _outer_op.reset(token)


def _tracer() -> Any:
    mode = get_proxy_mode()
    assert mode is not None
    return mode.tracer


def _was_in_place(op: OpOverload) -> bool:
    """Tracing has made `tril_` into `tril`, say, whose result would not keep its operand's strides."""
    return getattr(_tracer().torch_fn_metadata, "__name__", None) == f"{op.overloadpacket.__name__}_"


def _left(call: Callable[[], Any], may_raise: bool) -> Any:
    with refusing_untraceable():
        results = call()
    tensors = [each for each in tree_leaves(results) if isinstance(each, Tensor)]
    for tensor in tensors:
        leave(get_proxy_slot(tensor, _tracer()).proxy.node)
    if may_raise and tensors:
        torch.ops.aten._assert_tensor_metadata.default(tensors[0])  # a use, so that the op is not dropped as dead
    return results


def _conformed(result: Any, eager: Result | None) -> Any:
    """The casts and copies that this adds cost nothing inside a region."""
    if not isinstance(result, Tensor) or eager is None:
        return result
    if eager.order is not None and len(eager.order) == result.ndim and is_plain(result):
        long = [dim for dim in eager.order if eager.shape[dim] > 1 and hint(result.size(dim)) > 1]
        if not is_dense(result) or long != [dim for dim in innermost_first(result) if dim in long]:
            order = list(reversed(eager.order))
            laid_out = result.permute(order).clone(memory_format=torch.contiguous_format)
            result = laid_out.permute([order.index(dim) for dim in range(result.ndim)]).clone()  # and so no view
    return result.to(eager.dtype)
