"""The backend beside other parts of torch: graphs within graphs, matmuls, and several processes."""

from copy import deepcopy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fuser import tuning
from fuser.backend import Backend
from fuser.backend.matmuls import pad_matmuls
from tests.backend.helpers import compare, compare_with_gradients


def block(x, weight):
    return (x @ weight).sin() * 2


nested = torch.compiler.nested_compile_region(block)
WRAPPED = {
    "nested": lambda x, weight: nested(nested(x, weight), weight) + 1,
    "cond": lambda x, weight: torch.cond(x.sum() > 0, block, lambda x, weight: (x * weight).sin(), (x, weight)),
    "checkpoint": lambda x, weight: checkpoint(block, x, weight, use_reentrant=False) + 1,
}


@pytest.mark.parametrize("name", WRAPPED)
@pytest.mark.parametrize("dynamic", [False, True])
def test_what_is_inside_is_fused(device, name, dynamic):
    x, weight = (torch.rand(4, 4, device=device) for _ in range(2))
    coverage = compare(WRAPPED[name], *[(each, weight) for each in (x, -x, x + 1)], dynamic=dynamic)
    assert coverage.fused["aten.sin.default"] and "aten.sin.default" not in coverage.left
    coverage = compare_with_gradients(WRAPPED[name], x, weight, dynamic=dynamic)
    assert coverage.fused["aten.cos.default"] and "aten.cos.default" not in coverage.left


def test_a_write_to_a_nested_regions_saved_result_is_noticed(device):
    @torch.compiler.nested_compile_region
    def twice(x, weight):
        return (y := x @ weight), y @ weight

    compiled = torch.compile(lambda x, weight: twice(twice(x, weight)[1], weight), backend=Backend(), fullgraph=True)
    y, z = compiled(*(torch.rand(shape, device=device, requires_grad=True) for shape in ((2, 3, 4), (4, 4))))
    y.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        z.sum().backward()


def test_the_body_of_a_loop_is_fused(device):
    def function(x, weight):
        start = (torch.zeros((), device=device), x)
        return torch.while_loop(lambda turn, _: turn < 3, lambda turn, x: (turn + 1, block(x, weight)), start)[1]

    assert compare(function, [torch.rand(4, 4, device=device) for _ in range(2)]).fused["aten.sin.default"]


def vocabulary(x, weight, bias, gradient):
    return torch.addmm(bias, x, weight.t()), gradient @ weight, gradient.t() @ x


@pytest.mark.parametrize("turned", [False, True])
def test_padded_matmuls_have_whole_vectors_in_each_row(monkeypatch, turned):
    monkeypatch.setattr(tuning, "PADDED_SIDE", 1)
    monkeypatch.setattr(tuning, "PADDED_PRODUCTS", 1)
    inputs = [torch.randint(-2, 3, shape).bfloat16() for shape in ((16, 8), (13, 8), (13,), (16, 13))]
    inputs = [each.t().contiguous().t() if turned else each for each in inputs]
    module = make_fx(vocabulary, tracing_mode="fake")(*inputs)
    pad_matmuls(module.graph)
    module.graph.eliminate_dead_code()
    module.recompile()
    assert_close(module(*inputs), vocabulary(*inputs), rtol=0, atol=0, check_stride=True)
    products = [node for node in module.graph.nodes if "mm" in str(node.target)]
    matrices = [each.meta["val"] for node in products for each in (node, *node.args[-2:])]
    assert len(matrices) == 9 and all(max(each.stride()) % 8 == 0 for each in matrices)
    if not turned:  # the weight, the bias and the gradient, once each
        assert sum("pad" in str(node.target) for node in module.graph.nodes) == 3


@pytest.mark.gpu
def test_an_odd_vocabulary_gives_eagers_results():
    def function(x, weight, bias):
        return torch.nn.functional.linear(x, weight, bias).relu()

    shapes = ((2, 512, 256), (5003, 256), (5003,))
    inputs = [(torch.rand(shape, device="cuda") < 0.05).half() for shape in shapes]
    assert compare_with_gradients(function, *inputs).fused["aten.constant_pad_nd.default"]


class Stack(torch.nn.Sequential):
    def forward(self, x):  # Dynamo starts only in a user's own code
        return super().forward(x)


def train_beside_another(rank, meeting):
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    torch.manual_seed(0)
    layers = [each for _ in range(3) for each in (torch.nn.Linear(512, 512), torch.nn.GELU(), torch.nn.LayerNorm(512))]
    model, batches, backend = Stack(*layers), torch.randn(2, 2, 4, 512), Backend()
    alone = deepcopy(model)
    # Buckets this small have Dynamo cut the graph, so that gradients are sent while the backward pass goes on.
    compiled = torch.compile(DistributedDataParallel(model, bucket_cap_mb=1), backend=backend)
    for batch in batches:
        compiled(batch[rank]).sin().mean().backward()
        alone(batch).sin().mean().backward()
        assert_close(*([each.grad for each in some.parameters()] for some in (model, alone)))
    assert backend.coverage.graphs > 2 and backend.coverage.regions, backend.coverage
    torch.distributed.destroy_process_group()


def test_two_processes_average_their_gradients(tmp_path):
    torch.multiprocessing.spawn(train_beside_another, (tmp_path / "meeting",), nprocs=2)
