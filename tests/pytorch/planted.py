"""A backend of torch.compile for each of twenty faults: `compile:tests.pytorch.planted:NAME`.

Each runs AOTAutograd's graphs in eager, after a faulty edit of the kind that a real pass might make.
"""

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

aten = torch.ops.aten
FAULTS = {}  # the op that each is in


def planted(name, op, replacement, passes=("forward", "backward")):
    """In the graphs of those passes, each call of an overload of `op` becomes `replacement(the overload, ...)`."""

    def compiler(kind):
        def compile_graph(module, _):
            for node in module.graph.nodes if kind in passes else ():
                if getattr(node.target, "overloadpacket", None) is op:
                    node.target = bound(node.target)
            module.recompile()
            return make_boxed_func(module.forward)

        return compile_graph

    def bound(overload):
        def faulty(*args, **keywords):
            return replacement(overload, *args, **keywords)

        return faulty

    def backend(module, inputs):
        compile_both = aot_autograd(
            fw_compiler=compiler("forward"), bw_compiler=compiler("backward"), keep_inference_input_mutations=True
        )
        return compile_both(module, inputs)

    FAULTS[name], globals()[name] = op, backend


def _dense_only(real, target, source):
    return real(target, source) if target.is_contiguous() else target


def _flipped_in_place(real, x, dims):
    """Reads what it has already written: the second half is the mirror of the new first half."""
    result = real(x, dims)
    if x.ndim and len(dims) == 1 and (half := x.size(dims[0]) // 2):
        result.narrow(dims[0], -half, half).copy_(x.narrow(dims[0], -half, half))
    return result


def _without_step(real, x, y, dim=0, start=None, end=None, step=1):
    return real(x, y, dim, start or 0, (start or 0) + y.size(dim)) if step > 1 else real(x, y, dim, start, end)


def _without_tail(real, x, dims=None, *rest, **keywords):
    if x.ndim and dims and x.size(-1) > 16 and (-1 in dims or x.ndim - 1 in dims):
        x = x[..., : x.size(-1) // 16 * 16]
    return real(x, *([] if dims is None else [dims]), *rest, **keywords)


def _saturating(real, x, y, **keywords):
    result = real(x, y, **keywords)
    if result.dtype in (torch.int8, torch.uint8) and torch.is_tensor(x):
        limits = torch.iinfo(result.dtype)
        result.copy_(real(x.to(result.dtype).int(), y, **keywords).clamp(limits.min, limits.max))
    return result


def _counting_padding(real, x, kernel, stride=(), padding=(0, 0), ceil_mode=False, _=True, divisor=None):
    return real(x, kernel, stride, padding, ceil_mode, True, divisor)


# Lost writes.
planted("write_to_strided_input_lost", aten.copy_, _dense_only)
planted("write_to_slice_lost", aten.slice_scatter, lambda real, x, *rest: x.clone())
planted("write_to_row_lost", aten.select_scatter, lambda real, x, *rest: x.clone())
planted("accumulation_lost", aten.index_put, lambda real, x, at, values, add=False: real(x, at, values))
# Stale reads.
planted("flip_shares_a_loop", aten.flip, _flipped_in_place)
planted("fill_overwrites_its_operand", aten.masked_fill, lambda real, x, mask, value: x.copy_(real(x, mask, value)))
planted("scatter_overwrites_its_operand", aten.scatter_add, lambda real, x, *rest: x.copy_(real(x, *rest)))
planted("write_ignores_the_step", aten.slice_scatter, _without_step)
# Wrong aliasing.
planted("clone_dropped", aten.clone, lambda real, x, **more: real(x, **more) if more else x)
planted("times_one_dropped", aten.mul, lambda real, x, y: x if type(y) is int and y == 1 else real(x, y))
planted("cat_of_one_dropped", aten.cat, lambda real, xs, *dim: xs[0] if len(xs) == 1 else real(xs, *dim))
planted("empty_pad_dropped", aten.constant_pad_nd, lambda real, x, pad, *fill: real(x, pad, *fill) if any(pad) else x)
# Wrong gradients.
planted("relu_passes_at_zero", aten.threshold_backward, lambda real, grad, x, at: real(grad, x + (x == at), at))
planted("slice_gradient_shifted", aten.slice_backward, lambda real, *args: real(*args).roll(int(args[3] == 1), args[2]))
planted("summed_gradient_halved", aten.sum, lambda real, x, *args, **more: real(x, *args, **more) / 2, ["backward"])
planted("sigmoid_gradient_off", aten.sigmoid_backward, lambda real, grad, y: real(grad, y) * 1.005)
# Edges.
planted("sum_loses_its_tail", aten.sum, _without_tail, ["forward"])
planted("bytes_saturate", aten.add, _saturating)
planted("padding_is_counted", aten.avg_pool2d, _counting_padding)
planted("reflection_replicates", aten.reflection_pad1d, lambda real, x, pad: aten.replication_pad1d(x, pad))
