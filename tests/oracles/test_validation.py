import pytest
import torch

import oracles
from fuser import DataType, FusionDefinition, FusionError
from fuser.errors import BadIndexError
from oracles import movement
from oracles.matmul_settings import MatmulSettings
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


@pytest.fixture
def tf32():
    """On the GPU and on the CPU."""
    settings = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    before = [each.fp32_precision for each in settings]
    for each in settings:
        each.fp32_precision = "tf32"
    yield
    for each, precision in zip(settings, before, strict=True):
        each.fp32_precision = precision


def cut_to_tf32(x):
    return (x.view(torch.int32) & ~0x1FFF).view(torch.float32)


def test_tf32_is_accepted_only_where_it_is_turned_on(request):
    x = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
    fd, coarse = define(lambda ops, x: ops.matmul(x, x), x), cut_to_tf32(x) @ cut_to_tf32(x)
    if torch.backends.mkldnn.matmul.fp32_precision == "none":
        assert not oracles.check(fd, [x], [coarse]).ok
        with pytest.raises(AssertionError):
            fd.validate([x], [coarse])
    request.getfixturevalue("tf32")
    assert oracles.check(fd, [x], [coarse]).ok and not oracles.check(fd, [x], [coarse * 1.01]).ok
    fd.validate([x], [coarse])
    whole = (4 * x).round()
    assert not oracles.check(fd, [whole], [(whole @ whole).nextafter(whole)]).ok


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_products_pass_under_tf32(tf32, dtype):
    x = torch.randn(4, 64, 64, dtype=dtype, device="cuda")
    fd = define(lambda ops, x: (ops.matmul(x, x), ops.linear(x, ops.select(x, 0, 0))), x)
    fd.validate([x])
    wide = x.to(torch.complex128 if dtype.is_complex else torch.float64)
    fd.validate([x], [wide @ wide, wide @ wide[0].T])
    define(lambda ops, x: ops.sdpfa_fwd(x, x, x)[:2], x.real).validate([x.real])


@pytest.mark.gpu
def test_a_product_passes_when_halves_are_summed_in_half(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    x = torch.rand(256, 256, dtype=torch.half, device="cuda")
    define(lambda ops, x: ops.matmul(x, x), x).validate([x])


@pytest.mark.parametrize(("override", "digits"), [("0", None), ("1", 11)])
def test_cublas_own_variable_overrides_torchs_setting(tf32, monkeypatch, override, digits):
    torch.backends.cuda.matmul.fp32_precision = "ieee" if digits else "tf32"
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    assert MatmulSettings.on(torch.device("cuda")).digits == digits


def test_a_scan_of_a_0d_tensor_is_held_to_its_reference():
    given = torch.tensor(2.0)
    assert define(lambda ops, x: ops.cumsum(x, 0), given).validate([given], [given], device="cpu")[0].item() == 2


def test_a_call_too_large_for_bounds_is_held_to_eagers_results(monkeypatch):
    monkeypatch.setitem(movement.MAX_ELEMENTS, "cpu", 2**14)
    with FusionDefinition() as fd:
        x = fd.define_tensor([2, 2**16])
        fd.add_output(fd.ops.tanh(x))
        fd.add_output(fd.ops.sum(x, [0]))
        fd.add_output(fd.ops.neg(x), alias_input=x)
    given = torch.linspace(-2, 2, 2**17).view(2, -1)
    with pytest.raises(oracles.TooLarge):
        oracles.expect(fd, [given])
    torch.testing.assert_close(fd.validate([given.clone()]), [given.tanh(), given.sum(0)])
    with pytest.raises(AssertionError, match=r"output 2 .*elements are wrong"):  # the input was not written
        validate(fd.program, [given], lambda: [given.tanh(), given.sum(0)])
    with pytest.raises(AssertionError, match=r"output 0 .*elements are wrong"):
        validate(fd.program, [given], lambda: [given.tanh() * 1.001, given.sum(0)])
    with pytest.raises(oracles.TooLarge, match="eager would draw other random values"):
        define(lambda ops, x: ops.rand_like(x), given).validate([given])


@pytest.mark.gpu
def test_a_billion_elements_are_validated():
    if torch.cuda.mem_get_info()[0] < 2**35:
        pytest.skip("needs 32 GiB")
    given = torch.randint(-2, 3, (2**20 + 1, 1024), dtype=torch.half, device="cuda")
    fd = define(lambda ops, x: (ops.cast(ops.add(x, 1.0), DataType.Half), ops.sum(x, [1], dtype=DataType.Float)), given)
    assert torch.equal(fd.validate([given])[0][-1], given[-1] + 1)
