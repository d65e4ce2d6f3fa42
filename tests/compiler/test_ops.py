"""Each op of the table on the fuser, against the oracle at awkward values and against torch's own op."""

from contextlib import suppress

import pytest
import torch
from torch.nn import functional

from fuser import DataType, FusionError
from fuser.ir import OPS, Takes
from tests.compiler.helpers import define, run_checked, whole_numbers
from tests.oracles.support import COMPLEXES, FLOAT8S, awkward_pairs, mixed


def every_pointwise_op(ops, x, y):
    results = []
    for op in OPS.values():
        with suppress(FusionError):  # not for this dtype
            if op.pointwise:
                operands = [(x, y)[at % 2] if param.takes is Takes.OPERAND else 2 for at, param in enumerate(op.params)]
                results.append(getattr(ops, op.name)(*operands))
    return results


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.int16, torch.float32, torch.float64, *FLOAT8S, *COMPLEXES], ids=str
)
def test_every_pointwise_op_at_awkward_values(dtype, device):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.cat([column, mixed(dtype, 1000, generator)]).to(device) for column in awkward_pairs(dtype)]
    assert len(run_checked(define(every_pointwise_op, *inputs), inputs)) > 35


def test_narrow_integers_promote_and_wrap_as_in_torch(device):
    x, y = whole_numbers(9, low=100, high=127, device=device).char(), whole_numbers(9, low=200, high=256).byte()
    y = y.to(device)
    fd = define(lambda ops, x, y: (x + x, x * y, y + 100, ops.sum(y), ops.max(x)), x, y)
    torch.testing.assert_close(fd.execute([x, y]), [x + x, x * y, y + 100, y.sum(), x.max()])


def test_triu_embedding_and_welford_match_torch(device):
    table, index = whole_numbers(7, 5, device=device), whole_numbers(2, 3, low=0, high=7, device=device).long()

    def body(ops, table, index):
        embedded = [ops.embedding_fwd(index, table), ops.embedding_fwd(index, table, 0, 9.0, 1.0, False, False)]
        return ops.triu(table), ops.triu(table, -2), *embedded, *ops.welford(table, [1])

    expected = [table.triu(), table.triu(-2), table[index], functional.embedding(index, table.clone(), 0, 9.0, 1.0)]
    expected += [table.mean(1), table.var(1) * 4, torch.full([7], 5, device=device)]
    torch.testing.assert_close(run_checked(define(body, table, index), [table, index]), expected)


@pytest.mark.parametrize("dtype", FLOAT8S, ids=str)
def test_every_float8_value_and_every_tie_between_two(dtype, device):
    narrow = torch.arange(256, device=device).byte().view(dtype)
    ties = narrow.float() / 2 + narrow.float().roll(1) / 2
    wide = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), ties.new_tensor([470, 61440, -1e9])])
    fd = define(lambda ops, x, y: (ops.cast(x, DataType.Float), ops.cast(y, x.dtype())), narrow, wide)
    widened, rounded = fd.execute([narrow, wide])
    expected = (wide.clamp(-448, 448) if dtype is torch.float8_e4m3fn else wide).to(dtype)
    torch.testing.assert_close(
        [widened, rounded.float()], [narrow.float(), expected.float()], rtol=0, atol=0, equal_nan=True
    )


def test_complex_numbers_promote_and_reduce_as_in_torch(device):
    x = whole_numbers(3, 40, device=device)
    z = torch.complex(x, x.flip(1))

    def body(ops, x, z):
        return x * 2j, z * ops.cast(x, DataType.Double), ops.sum(z, [1]), *ops.var_mean(z, [1]), ops.prod(z, [0])

    expected = [x * 2j, z * x.double(), z.sum(1), *torch.var_mean(z, 1), z.prod(0)]
    torch.testing.assert_close(run_checked(define(body, x, z), [x, z]), expected)
    with pytest.raises(FusionError, match="call resolve_conj"):
        define(body, x, z).execute([x, z.conj()])
    with pytest.raises(FusionError, match="complex numbers have no order"):
        define(lambda ops, z: ops.max(z), z)
