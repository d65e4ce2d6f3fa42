import pytest
import torch

from fuser import DataType, FusionError
from fuser.errors import BadIndexError
from oracles.validation import validate
from tests.oracles.support import define

GIVEN = torch.linspace(-2, 2, 2000).view(2, 1000)


def test_validate_returns_the_outputs(device):
    given = GIVEN.to(device)
    fd = define(lambda ops, x: ops.sum(ops.tanh(x), [1]), given)
    for references in (None, [given.double().tanh().sum(1)]):
        torch.testing.assert_close(fd.validate([given], references), [given.tanh().sum(1)])


def test_a_wrong_result_raises_the_verdict():
    program = define(lambda ops, x: ops.exp(x), GIVEN).program
    with pytest.raises(AssertionError, match=r"output 0 .*2,000 of 2,000 elements are wrong"):
        validate(program, [GIVEN], lambda: [GIVEN.exp() * 1.00001], None)


@pytest.mark.parametrize("references", [None, [GIVEN]])
@pytest.mark.parametrize("inputs", [[], [GIVEN[0]], ["text"]])
def test_an_invalid_call_raises_the_fusers_error(inputs, references):
    with pytest.raises(FusionError, match=r"input.* expected"):
        define(lambda ops, x: ops.exp(x), GIVEN).validate(inputs, references)


def test_a_bad_index_raises_the_fusers_error(device):
    inputs = [torch.ones(4, device=device), torch.tensor([9], device=device)]
    with pytest.raises(BadIndexError, match="9"):
        define(lambda ops, table, index: ops.gather(table, index, 0), *inputs).validate(inputs)


@pytest.mark.parametrize(
    ("build", "dtype", "tolerated", "refused"),
    [
        (lambda ops, x: ops.sum(x, [1]), torch.float32, 5e-5, 7e-5),
        (lambda ops, x: ops.select(x, 0, 1), torch.float32, 1e-6, 2e-6),
        (lambda ops, x: ops.cast(ops.sum(x, [1]), DataType.Half), torch.float16, 0.12, 0.13),
        (lambda ops, x: ops.cast(ops.sum(x, [1]), DataType.BFloat16), torch.bfloat16, 1.2, 1.3),
        (lambda ops, x: ops.cast(ops.sum(x, [1]), DataType.Int), torch.int64, 0, 1),
    ],
)
def test_references_get_the_customary_tolerances(build, dtype, tolerated, refused):
    program, references = define(build, GIVEN).program, [torch.zeros(2, dtype=dtype)]
    validate(program, [GIVEN], lambda: [references[0] + tolerated], references)
    with pytest.raises(AssertionError, match="2 of 2 elements are wrong"):
        validate(program, [GIVEN], lambda: [references[0] + refused], references)


def test_references_must_be_a_list_of_as_many_tensors():
    program = define(lambda ops, x: ops.abs(x), GIVEN).program
    with pytest.raises(AssertionError, match="expected 2 outputs"):
        validate(program, [GIVEN], lambda: [GIVEN], [GIVEN, GIVEN])
    with pytest.raises(FusionError, match="reference_outputs: expected a list of tensors"):
        validate(program, [GIVEN], lambda: [GIVEN], GIVEN)
