"""Fusions as operators of torch.library."""

from copy import deepcopy
from random import Random

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing import assert_close

import fuser.backend  # noqa: F401
from corpus.recipes import make_inputs
from fuser import DataType, FusionDefinition, FusionError
from fuzz.languages.fusion.grammar import Limits, generate
from tests.compiler.helpers import define, whole_numbers


def matrix(fd, dtype=DataType.Float):
    return fd.define_tensor(shape=[-1, -1], contiguity=[True, True], dtype=dtype)


def scaled(backward=None):
    """Takes (x, counts, scale), and gives x * x * counts * scale and x's row sums."""
    with FusionDefinition() as fd:
        x, counts, scale = matrix(fd), matrix(fd, DataType.Int), fd.define_scalar(dtype=DataType.Double)
        fd.add_output(x * x * counts * scale)
        fd.add_output(fd.ops.sum(x, [1]))
    return fd.as_custom_op("fuser_tests::scaled", backward)


def gradient_definition():
    with FusionDefinition() as fd:
        x, counts, scale = matrix(fd), matrix(fd, DataType.Int), fd.define_scalar(dtype=DataType.Double)
        first, second = matrix(fd), fd.define_tensor(shape=[-1], contiguity=[True], dtype=DataType.Float)
        fd.add_output(2 * x * counts * scale * first + second[:, None])
    return fd


def gradient_function():
    return lambda x, counts, scale, first, second: (2 * x * counts * scale * first + second[:, None], None)


def inputs(device, rows=3, columns=5):
    x = whole_numbers(rows, columns, device=device)
    return x.requires_grad_(), x.detach().long().flip(0), 0.5


@pytest.mark.parametrize("backward", [gradient_definition, gradient_function])
@pytest.mark.parametrize("backend", [None, "aot_eager", "fuser"])
def test_gradients_flow_through_it(device, backward, backend):
    op = scaled(backward())

    def loss(op, x, counts, scale):
        first, second = op(x.sin(), counts, scale)
        return first.sum() + second.square().sum()

    given = inputs(device)
    expected = loss(lambda x, counts, scale: (x * x * counts * scale, x.sum(1)), *given)
    torch._dynamo.reset()
    result = (torch.compile(loss, backend=backend, fullgraph=True) if backend else loss)(op, *given)
    assert_close([result, *torch.autograd.grad(result, given[0])], [expected, *torch.autograd.grad(expected, given[0])])


def test_it_passes_opcheck(device):
    assert set(torch.library.opcheck(scaled(gradient_definition()), inputs(device)).values()) == {"SUCCESS"}


def test_views_and_repeats_become_tensors_of_their_own(device):
    def body(ops, x):
        doubled = x * 2
        spread = ops.broadcast_in_dim(ops.sum(x, [1]), [3, 5], [0])
        return x, ops.permute(x, [1, 0]), doubled, doubled, spread, ops.stride_order(doubled, [0, 1]), x[:0]

    x = whole_numbers(3, 5, device=device)
    fd = define(body, x)
    op = fd.as_custom_op("shared")
    torch.library.opcheck(op, (x,))
    assert_close(op(x), fd.execute([x]))
    assert [each.is_contiguous() for each in torch.ops.fuser.shared(x)] == [True] * 5 + [False, True]


@pytest.mark.parametrize("returns", [False, True])
def test_it_may_write_to_an_input(device, returns):
    with FusionDefinition() as fd:
        total, x = matrix(fd), matrix(fd)
        fd.add_output(total + x, alias_input=total)
        if returns:
            fd.add_output(-x)
    op = fd.as_custom_op("fuser_tests::accumulate")
    total, x = torch.zeros(2, 3, device=device), whole_numbers(2, 3, device=device)
    torch.library.opcheck(op, (total.clone(), x))
    torch._dynamo.reset()
    results = torch.compile(lambda total, x: op(total, x * 2), backend="fuser", fullgraph=True)(total, x)
    assert_close([total, *results], [x * 2, *[x * -2] * returns])


def test_sizes_stay_symbolic(device):
    with FusionDefinition() as fd:
        x, width = matrix(fd), fd.define_scalar(dtype=DataType.Int)
        fd.add_output(fd.ops.reshape(fd.ops.cat([x[1:, ::2], x[:1, ::2]], 0), [-1]))
        fd.add_output(fd.ops.pad(fd.ops.softmax(x, 1), [width, x.size(0) * 2]))
    op, counter = fd.as_custom_op("fuser_tests::resized"), CompileCounterWithBackend("aot_eager")

    class Model(torch.nn.Module):
        def forward(self, x):
            return [each + 1 for each in op(x, x.shape[1] + 1)]

    torch._dynamo.reset()
    compiled = torch.compile(Model(), backend=counter, dynamic=True, fullgraph=True)
    free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(Model(), (whole_numbers(4, 7, device=device),), dynamic_shapes=[free]).module()
    for shape in ((4, 7), (6, 10), (9, 5)):
        x = whole_numbers(*shape, device=device)
        assert_close([compiled(x), exported(x)], [Model()(x)] * 2)
    assert counter.frame_count == 1


def test_generated_programs_are_traced_as_they_run():
    for seed in range(25):
        case = generate(Random(seed), Limits(max_ops=8, max_elements=200, huge=False))
        op, given = FusionDefinition.from_program(case.program).as_custom_op("generated"), case.calls[0]
        given = make_inputs(given, "cpu", case.program)
        with FakeTensorMode(shape_env=ShapeEnv()) as mode:
            traced = op(*(mode.from_tensor(each) if torch.is_tensor(each) else each for each in given))
        for fake, real in zip(traced, op(*given), strict=True):
            assert (fake.shape, fake.dtype, fake.is_contiguous()) == (real.shape, real.dtype, real.is_contiguous())


def test_export_needs_no_bound_on_a_size(device):
    x = whole_numbers(4, 7, device=device)
    fd = define(lambda ops, x: (ops.mean(x, dim=1), ops.argmax(x, 0), ops.flip(x, [0]), x[-1]), x, static=False)
    model, op = torch.nn.Module(), fd.as_custom_op("fuser_tests::unbounded")
    model.forward = lambda x: op(x)
    sizes = {0: torch.export.Dim("rows"), 1: torch.export.Dim("columns")}
    exported, other = torch.export.export(model, (x,), dynamic_shapes=[sizes]), whole_numbers(9, 3, device=device)
    assert_close(exported.module()(other), fd.execute([other]))


def test_an_edited_fusion_traces_to_another_graph():
    x, graphs, ops = torch.ones(3), set(), []
    for factor in (2, 3):
        ops.append(define(lambda _, x, factor=factor: x * factor, x).as_custom_op("fuser_tests::edited"))
        graphs.add(make_fx(lambda x: ops[-1](x))(x).code)
    assert len(graphs) == 2 and deepcopy(ops)[1](x)[0].tolist() == [3] * 3
    with pytest.raises(FusionError, match="another has taken its name"):
        ops[0](x)


def test_an_op_that_was_defined_again_calls_the_one_that_is_registered():
    x = torch.ones(3)
    first, second = (define(lambda _, x: x * 2, x).as_custom_op("fuser_tests::again") for _ in range(2))
    del first._opoverload  # freed by torch, so whether a use of it fails is a matter of chance
    assert first(x)[0].tolist() == second(x)[0].tolist() == [2] * 3


def test_a_whole_graph_with_execute_points_here():
    fd = define(lambda ops, x: -x, torch.ones(3))
    with pytest.raises(torch._dynamo.exc.Unsupported, match="as_custom_op"):
        torch.compile(lambda x: fd.execute([x]), backend="eager", fullgraph=True)(torch.ones(3))


def test_two_draws_are_not_merged(device):
    x = torch.zeros(64, device=device)
    op = define(lambda ops, x: ops.rand_like(x), x).as_custom_op("fuser_tests::noise")
    assert torch.Tag.nondeterministic_seeded in torch.ops.fuser_tests.noise.default.tags
    assert torch.compile(lambda x: op(x)[0] - op(x)[0], backend="fuser", fullgraph=True)(x).any()


@pytest.mark.gpu
def test_it_can_be_captured():
    op, (x, counts, scale), graph = scaled(), inputs("cuda"), torch.cuda.CUDAGraph()
    x = x.detach()
    op(x, counts, scale)
    with torch.cuda.graph(graph):
        results = op(x, counts, scale)
    x.add_(1)
    graph.replay()
    assert_close(results, op(x, counts, scale))


def test_mistakes_are_named():
    x = torch.ones(2, 3)
    fd = define(lambda ops, x: -x, x)
    with FusionDefinition() as writing:
        target = matrix(writing)
        writing.add_output(-target, alias_input=target)
    for call, message in [
        (lambda: fd.as_custom_op("a b"), "as_custom_op: name: expected"),
        (lambda: fd.as_custom_op("a::b::c"), "name: expected"),
        (lambda: fd.as_custom_op("aten::add"), "reserved"),
        (lambda: writing.as_custom_op("negate")(torch.ones(2, 2, requires_grad=True) * 2), "use no_grad"),
        (lambda: fd.as_custom_op("negate", fd), "expected 2 inputs"),
        (lambda: fd.as_custom_op("negate", 3), "a FusionDefinition or a function"),
        (lambda: writing.as_custom_op("negate", lambda x: x), "writes to an input"),
        (lambda: fd.as_custom_op("negate")(x.double()), r"fuser::negate: input 0 \(T0\): expected dtype Float"),
        (lambda: fd.as_custom_op("negate", lambda *both: both)(x.requires_grad_())[0].sum().backward(), "1 gradients"),
    ]:
        with pytest.raises(FusionError, match=message):
            call()


def test_forward_mode_is_refused(device):
    op, (x, *others) = scaled(gradient_function()), inputs(device)
    with pytest.raises(FusionError, match="no forward-mode gradient"):
        torch.func.jvp(lambda x: op(x, *others)[0], (x,), (x,))
    _, tangent = torch.func.jvp(lambda y: y * op(x, *others)[0], (x,), (x,))
    assert_close(tangent, x * op(x, *others)[0])
