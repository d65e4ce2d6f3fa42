"""Which results require a gradient, pass one on, and share memory."""

import pytest
import torch
from torch.testing import assert_close

from fuser.backend import Backend


def without_grad(function, tensor):
    with torch.no_grad():
        return function(tensor)


RESULTS = {
    "beside_a_view": lambda x, y: (y.view(-1), y.detach()),
    "beside_its_base": lambda x, y: (y, y.detach(), y.detach()),
    "of_a_view": lambda x, y: (y[0], y[1].detach(), y.t()),
    "viewed": lambda x, y: (y.view(-1), y.detach().t(), y.detach()[0]),
    "twin_of_a_view": lambda x, y: (y[:, :2].t(), y.detach()[:, :2].t(), y.data[:, :2].t().view(torch.int32)),
    "written_with_a_gradient": lambda x, y: (x.detach().add_(x * 2),),
    "of_an_input": lambda x, y: (x.view(-1), x.detach(), x[0].detach(), y),
    "data": lambda x, y: (y.view(-1), y.data, x.data),
    "equal_but_apart": lambda x, y: (y.sort().values, y.sort().values, y.cos(), y.cos()),
    "inside": lambda x, y: (y.view(-1), y * y.detach()),
    "no_grad_op": lambda x, y: (y.view(-1), without_grad(torch.sin, y)),
    "no_grad_view_of_an_input": lambda x, y: (y, without_grad(torch.t, x), without_grad(torch.t, x)[0]),
    "no_grad_view": lambda x, y: (y.view(-1), without_grad(torch.t, y)),
    "no_grad_view_alone": lambda x, y: (x * 2, without_grad(torch.t, y)),
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_are_detached_where_eagers_are(name, device):
    def function(x):
        return RESULTS[name](x, x.sin())

    outcomes = []
    for run in (torch.compile(function, backend=Backend(), fullgraph=True), function):
        x = torch.arange(6.0, device=device).view(2, 3).requires_grad_()
        results = run(x)
        storages = [each.untyped_storage().data_ptr() for each in (x, *results)]
        outcomes.append(
            {
                "values": results,
                "requires_grad": [each.requires_grad for each in results],
                "sharing": [storages.index(each) for each in storages],
                "gradient": torch.autograd.grad(sum(each.square().sum() for each in results), x),
            }
        )
    assert_close(*outcomes)
