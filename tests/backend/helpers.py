import torch
from torch.utils._pytree import tree_leaves

from fuser.backend import Backend


def compare(function, *calls, dynamic=False, **tolerances):
    """Holds the compiled `function` to eager's values, dtypes and strides in each call, and returns the coverage."""
    backend = Backend()
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    for inputs in calls:
        results = zip(tree_leaves(compiled(*inputs)), tree_leaves(function(*inputs)), strict=True)
        for number, (mine, eager) in enumerate(results):
            torch.testing.assert_close(mine, eager, equal_nan=True, msg=f"result {number}: {{}}".format, **tolerances)
            assert layout(mine) == layout(eager), f"result {number}"
    return backend.coverage


def layout(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]
